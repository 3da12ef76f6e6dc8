"""Unmodified library models from tiny configs, in the same form as models.py.

Weights are random, dropout is 0 and nothing is downloaded.
Needs transformers, peft, timm and torchvision.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


def gpt2():
    """GPT-2: tied head, Conv1D layers, position ids of batch size 1."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=37,
            n_positions=12,
            n_embd=16,
            n_layer=2,
            n_head=2,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            bos_token_id=1,
            eos_token_id=2,
            use_cache=False,
        )
    ).train()
    batch = {"input_ids": torch.randint(3, 37, (5, 7))}
    return model, batch, lambda m, b: m(b["input_ids"], labels=b["input_ids"]).loss


def bert_padded():
    """BERT classifier with padded attention masks."""
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    model = BertForSequenceClassification(
        BertConfig(
            vocab_size=37,
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=24,
            max_position_embeddings=12,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            num_labels=3,
        )
    ).train()
    mask = (torch.arange(7) < torch.tensor([3, 7, 2, 6, 4])[:, None]).long()
    batch = {"input_ids": torch.randint(1, 37, (5, 7)) * mask, "attention_mask": mask, "labels": torch.randint(3, (5,))}
    return model, batch, lambda m, b: m(**b).loss


def llama():
    """Llama: custom RMSNorm, rotary positions, grouped-query attention, no padding."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=37,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=12,
            use_cache=False,
        )
    ).train()
    batch = {"input_ids": torch.randint(3, 37, (5, 7))}
    return model, batch, lambda m, b: m(b["input_ids"], labels=b["input_ids"]).loss


def vit():
    """ViT: class token and position table as bare Parameters."""
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    model = ViTForImageClassification(
        ViTConfig(
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=24,
            image_size=12,
            patch_size=4,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            num_labels=3,
        )
    ).train()
    batch = {"pixel_values": torch.randn(5, 3, 12, 12), "labels": torch.randint(3, (5,))}
    return model, batch, lambda m, b: m(**b).loss


def llama_lora_padded():
    """peft LoRA on Llama with a padded batch and a per-sequence mean loss."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss_fn(m, b):
        logits = m(**b).logits[:, :-1]
        keep = b["attention_mask"][:, 1:]
        tokens = F.cross_entropy(logits.transpose(1, 2), b["input_ids"][:, 1:], reduction="none")
        return ((tokens * keep).sum(1) / keep.sum(1)).mean()

    torch.manual_seed(0)
    base = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=37,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=12,
            pad_token_id=0,
            use_cache=False,
        )
    )
    model = get_peft_model(
        base, LoraConfig(r=3, lora_dropout=0.0, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    ).train()
    mask = (torch.arange(7) < torch.tensor([3, 7, 2, 6, 4])[:, None]).long()
    return model, {"input_ids": torch.randint(3, 37, (5, 7)) * mask, "attention_mask": mask}, loss_fn


def timm_convnext():
    """timm ConvNeXt: layer scale, depthwise convolutions, channels-last LayerNorm and Linear."""
    from timm.models.convnext import ConvNeXt

    torch.manual_seed(0)
    model = ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 12, 16, 24), num_classes=3, ls_init_value=0.5).train()
    batch = (torch.randn(5, 3, 64, 64), torch.randint(3, (5,)))
    return model, batch, lambda m, b: F.cross_entropy(m(b[0]), b[1])


def resnet18_groupnorm():
    """torchvision resnet18 with GroupNorm: in-place ReLU and in-place residual sums."""
    from torchvision.models import resnet18

    torch.manual_seed(0)
    model = resnet18(num_classes=3, norm_layer=lambda channels: nn.GroupNorm(8, channels)).train()
    batch = (torch.randn(5, 3, 32, 32), torch.randint(3, (5,)))
    return model, batch, lambda m, b: F.cross_entropy(m(b[0]), b[1])


CASES = {
    f.__name__: f
    for f in (
        gpt2,
        bert_padded,
        llama,
        vit,
        llama_lora_padded,
        timm_convnext,
        resnet18_groupnorm,
    )
}
