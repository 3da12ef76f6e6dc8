"""Architectures from transformers and peft, each with its own loss and the batch that its collator would make."""

import peft
import torch
import transformers

from tests.zoo.entry import CLASSES, VOCABULARY, B, Entry, T, classes, mask, own_loss, targets, tokens

WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BODY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
TEXT = WORDS | BODY | {"max_position_embeddings": 16}
ENCODER = TEXT | {"num_labels": CLASSES}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 4}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
GPT = WORDS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
T5 = WORDS | {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
BART = WORDS | {"d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
PATCHES = BODY | {"image_size": 16, "patch_size": 4, "num_labels": CLASSES}
WAVES = BODY | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3), "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "num_labels": CLASSES}


def classified():
    return tokens() | {"labels": classes()}


def continued(left=False):
    batch = tokens(left)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def masked():
    batch = tokens()
    return batch | {
        "labels": batch["input_ids"].masked_fill((batch["attention_mask"] * torch.arange(T) % 2) == 0, -100)
    }


def spans():
    return tokens() | {"start_positions": torch.tensor([2, 0, 4, 1]), "end_positions": torch.tensor([6, 1, 4, 2])}


def translated():
    return tokens() | {"labels": targets()}


def images(size=16):
    return {"pixel_values": torch.randn(B, 3, size, size), "labels": classes()}


def segmented():
    return images(32) | {"labels": torch.randint(CLASSES, (B, 32, 32))}


def described():
    batch = continued()
    batch["input_ids"][:, 0], batch["labels"][:, 0] = VOCABULARY, -100  # the place of the image's one patch
    return batch | {"pixel_values": torch.randn(B, 3, 4, 4)}


def waves(labels=classes):
    return {"input_values": torch.randn(B, 256) * mask(32), "attention_mask": mask(32), "labels": labels()}


def spectrogram(key, *shape, labels):
    return {key: torch.randn(B, *shape), "labels": labels()}


def build(architecture, options):
    """Every rate of dropout and of router noise is zero."""
    kind = getattr(transformers, architecture)
    defaults = kind.config_class().to_dict()
    rates = [key for key, value in defaults.items() if ("drop" in key or "jitter" in key) and type(value) is float]
    return kind(kind.config_class(**dict.fromkeys(rates, 0.0) | options))


def stock(kind, architecture, batch, base, **options):
    return Entry("transformers", kind, lambda: (build(architecture, base | options), batch(), own_loss))


def checkpointed(entry):
    def make():
        model, batch, loss_fn = entry.build()
        model.gradient_checkpointing_enable()
        return model, batch, loss_fn

    return entry._replace(build=make)


def adapted(entry, method, **options):
    def make():
        model, batch, loss_fn = entry.build()
        return peft.get_peft_model(model, getattr(peft, method)(**options)), batch, loss_fn

    return Entry("peft", entry.kind, make)


MOE, SEQ2SEQ = "mixture of experts", "encoder-decoder"
# fmt: off
MODELS = {
    "bert": stock("text", "BertForMaskedLM", masked, TEXT),
    "roberta": stock("text", "RobertaForSequenceClassification", classified, ENCODER),
    "distilbert": stock("text", "DistilBertForQuestionAnswering", spans, WORDS, dim=16, n_layers=2, n_heads=2,
                        hidden_dim=24),
    "albert": stock("text", "AlbertForSequenceClassification", classified, ENCODER, embedding_size=8),
    "electra": stock("text", "ElectraForSequenceClassification", classified, ENCODER, embedding_size=8),
    "deberta-v2": stock("text", "DebertaV2ForSequenceClassification", classified, ENCODER, relative_attention=True,
                        pos_att_type=["p2c", "c2p"], position_buckets=4, pooler_hidden_size=16),
    "modernbert": stock("text", "ModernBertForMaskedLM", masked, TEXT, local_attention=4, cls_token_id=1,
                        sep_token_id=2),
    "gpt2": stock("text", "GPT2LMHeadModel", continued, GPT),
    "gpt2-classifier": stock("text", "GPT2ForSequenceClassification", classified, GPT, num_labels=CLASSES),
    "gpt-neox": stock("text", "GPTNeoXForCausalLM", continued, TEXT, num_attention_heads=2),
    "opt": stock("text", "OPTForCausalLM", continued, TEXT, ffn_dim=24, word_embed_proj_dim=8),
    "bloom": stock("text", "BloomForCausalLM", continued, WORDS, hidden_size=16, n_layer=2, n_head=2),
    "falcon": stock("text", "FalconForCausalLM", continued, TEXT),
    "llama": stock("text", "LlamaForCausalLM", continued, DECODER),
    "mistral": stock("text", "MistralForCausalLM", continued, DECODER, sliding_window=4),
    "qwen3": stock("text", "Qwen3ForCausalLM", lambda: continued(left=True), DECODER, tie_word_embeddings=True),
    "gemma2": stock("text", "Gemma2ForCausalLM", continued, DECODER, sliding_window=4),
    "phi3": stock("text", "Phi3ForCausalLM", continued, DECODER),
    "mamba": stock("text", "MambaForCausalLM", continued, WORDS, hidden_size=16, num_hidden_layers=2, state_size=4),
    "t5": stock(SEQ2SEQ, "T5ForConditionalGeneration", translated, T5),
    "bart": stock(SEQ2SEQ, "BartForConditionalGeneration", translated, BART, max_position_embeddings=16),
    "marian": stock(SEQ2SEQ, "MarianMTModel", translated, BART, max_position_embeddings=16),
    "mixtral": stock(MOE, "MixtralForCausalLM", continued, EXPERTS, num_local_experts=4),
    "mixtral-eager": stock(MOE, "MixtralForCausalLM", continued, EXPERTS, num_local_experts=4,
                           experts_implementation="eager"),
    "qwen2-moe": stock(MOE, "Qwen2MoeForCausalLM", continued, EXPERTS, num_experts=4, moe_intermediate_size=8,
                       shared_expert_intermediate_size=8),
    "olmoe": stock(MOE, "OlmoeForCausalLM", continued, EXPERTS, num_experts=4),
    "switch": stock(MOE, "SwitchTransformersForConditionalGeneration", translated, T5, num_decoder_layers=2,
                    num_experts=4, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1),
    "vit": stock("vision", "ViTForImageClassification", images, PATCHES),
    "dinov2": stock("vision", "Dinov2ForImageClassification", lambda: images(24), PATCHES),
    "beit": stock("vision", "BeitForImageClassification", images, PATCHES, use_relative_position_bias=True),
    "swinv2": stock("vision", "Swinv2ForImageClassification", lambda: images(32), {}, image_size=32, embed_dim=8,
                    depths=[2, 1], num_heads=[2, 2], window_size=4, num_labels=CLASSES),
    "segformer": stock("vision", "SegformerForSemanticSegmentation", segmented, {}, num_encoder_blocks=2,
                       depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16], patch_sizes=[7, 3], strides=[4, 2],
                       num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=8, num_labels=CLASSES),
    "llava": stock("vision and text", "LlavaForConditionalGeneration", described, {}, image_token_index=VOCABULARY,
                   text_config=DECODER | {"model_type": "llama", "vocab_size": VOCABULARY + 1}, image_seq_length=1,
                   vision_config=BODY | {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4},
                   vision_feature_layer=-1),
    "whisper": stock("audio", "WhisperForConditionalGeneration",
                     lambda: spectrogram("input_features", 6, 16, labels=targets) | {"attention_mask": mask(2)}, BART,
                     num_mel_bins=6, max_source_positions=8, max_target_positions=8, begin_suppress_tokens=None),
    "wav2vec2": stock("audio", "Wav2Vec2ForCTC", lambda: waves(targets), WAVES | WORDS),
    "hubert": stock("audio", "HubertForSequenceClassification", waves, WAVES, classifier_proj_size=8),
    "wavlm": stock("audio", "WavLMForSequenceClassification", waves, WAVES, classifier_proj_size=8, num_buckets=8),
    "ast": stock("audio", "ASTForAudioClassification", lambda: spectrogram("input_values", 16, 12, labels=classes),
                 BODY, patch_size=4, frequency_stride=3, time_stride=3, max_length=16, num_mel_bins=12,
                 num_labels=CLASSES),
}
# torch has no grouped matmul in float64. In Gemma, a float64 mask overflows in the softmax's float32.
MODELS |= {name: MODELS[name]._replace(dtype=torch.float32) for name in ("mixtral", "qwen2-moe", "olmoe", "gemma2")}
MODELS |= {
    "llama-checkpointed": checkpointed(MODELS["llama"]),
    "llama-lora": adapted(MODELS["llama"], "LoraConfig", task_type="CAUSAL_LM", r=2, target_modules="all-linear"),
    "llama-dora": adapted(MODELS["llama"], "LoraConfig", task_type="CAUSAL_LM", r=2, use_dora=True),
    "gpt2-lora": adapted(MODELS["gpt2"], "LoraConfig", task_type="CAUSAL_LM", r=2, fan_in_fan_out=True),
    "roberta-lora": adapted(MODELS["roberta"], "LoraConfig", task_type="SEQ_CLS", r=2,
                            target_modules=["query", "value", "word_embeddings"]),
    "t5-ia3": adapted(MODELS["t5"], "IA3Config", task_type="SEQ_2_SEQ_LM"),
    "gpt2-prompt": adapted(MODELS["gpt2"], "PromptTuningConfig", task_type="CAUSAL_LM", num_virtual_tokens=3),
    "llama-prefix": adapted(MODELS["llama"], "PrefixTuningConfig", task_type="CAUSAL_LM", num_virtual_tokens=3),
}
# fmt: on
