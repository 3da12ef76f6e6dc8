"""The models and batches that are measured: stock library models with seeded random weights and no dropout.

Each builder imports its own library, because those imports take seconds.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.config import Config
from bench.names import BFLOAT16, FLOAT32, TF32

Batch = dict[str, Tensor]
Grads = dict[str, Tensor]
LossFn = Callable[[Callable, Batch], Tensor]
Step = Callable[[], Any]
_Parts = tuple[nn.Module, Batch, LossFn, LossFn]

CLASSES = 10


@dataclass(frozen=True)
class Workload:
    """`loss_fn(model, batch)` sums over samples, so it is both one sample's loss and a plain step's.

    `losses_fn(model, batch)` gives the terms of that sum, as a `Tensor[B]`.
    """

    name: str
    kind: str
    model: nn.Module
    batch: Batch
    loss_fn: LossFn
    losses_fn: LossFn

    @property
    def batch_size(self) -> int:
        return len(self.batch["labels"])

    @property
    def device(self) -> torch.device:
        return self.batch["labels"].device

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @property
    def gradient_bytes(self) -> int:
        """The size of all per-sample gradients."""
        return self.batch_size * sum(p.nbytes for p in self.parameters.values())

    def samples(self, start: int, stop: int) -> Batch:
        return {key: tensor[start:stop] for key, tensor in self.batch.items()}

    def copied(self, *, own_weights: bool = False) -> "Workload":
        """A copy whose modules and parameters can be changed. With `own_weights`, so can the trainable values."""
        memo: dict[int, Any] = {
            id(p): nn.Parameter(p.detach().clone() if own_weights and p.requires_grad else p.detach(), p.requires_grad)
            for p in self.model.parameters()
        }
        return replace(self, model=copy.deepcopy(self.model, memo))

    def in_dtype(self, dtype: str) -> "Workload":
        """The same model and batch, with autocast around the forward pass for bf16. TF32 is `allow_tf32`'s matter."""
        if dtype != BFLOAT16:
            return self
        cast = partial(_under_autocast, self.device.type)
        return replace(self, loss_fn=partial(cast, self.loss_fn), losses_fn=partial(cast, self.losses_fn))


def build(name: str, config: Config) -> Workload:
    """Build one of the config's workloads on its device, in fp32. The same config gives the same weights and batch."""
    spec = config.workload(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model, batch, loss_fn, losses_fn = _BUILDERS[spec.model](spec.batch_size, **spec.sizes)
    batch = {key: tensor.to(config.device) for key, tensor in batch.items()}
    return Workload(name, spec.model, model.to(config.device).train(), batch, loss_fn, losses_fn)


def allow_tf32(dtype: str = FLOAT32) -> None:
    """Set this process's precision of fp32 products on a GPU. torch's default differs between the two kinds."""
    # These switches also set the newer fp32_precision, whereas setting that one makes it an error to read these.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = dtype == TF32


def _under_autocast(device_type: str, loss_fn: LossFn, model: Callable, batch: Batch) -> Tensor:
    with torch.autocast(device_type, torch.bfloat16):
        return loss_fn(model, batch)


def _classifier_loss(model: Callable, batch: Batch, reduction: str = "sum") -> Tensor:
    return F.cross_entropy(model(batch["inputs"]), batch["labels"], reduction=reduction)


_CLASSIFIER_LOSSES = _classifier_loss, partial(_classifier_loss, reduction="none")


def _transformers_loss(model: Callable, batch: Batch) -> Tensor:
    # The model's own loss is a mean, in which every sample has the same number of targets.
    return model(**batch).loss * len(batch["labels"])


def _logits(model: Callable, batch: Batch) -> Tensor:
    return model(**{key: tensor for key, tensor in batch.items() if key != "labels"}).logits


def _sequence_losses(model: Callable, batch: Batch) -> Tensor:
    return F.cross_entropy(_logits(model, batch), batch["labels"], reduction="none")


def _next_token_losses(model: Callable, batch: Batch) -> Tensor:
    # Shifting the labels, as transformers does, spares a copy of the logits.
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    losses = F.cross_entropy(_logits(model, batch).flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets).sum(1) / (targets.shape[1] - 1)


def _classifier(model: nn.Module, *input_shape: int) -> _Parts:
    batch = {"inputs": torch.randn(input_shape), "labels": torch.randint(CLASSES, input_shape[:1])}
    return model, batch, *_CLASSIFIER_LOSSES


def _text(vocabulary: int, *shape: int) -> Batch:
    tokens = torch.randint(vocabulary, shape)
    # A tokenizer returns a mask even when nothing is padded.
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def _mlp(batch_size: int, *, inputs: int, width: int, layers: int) -> _Parts:
    model = nn.Sequential()
    for fan_in, fan_out in pairwise([inputs] + [width] * layers):
        model.extend([nn.Linear(fan_in, fan_out), nn.ReLU()])
    return _classifier(model.append(nn.Linear(width, CLASSES)), batch_size, inputs)


def _cnn(batch_size: int) -> _Parts:
    model = nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=3),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, CLASSES),
    )
    return _classifier(model, batch_size, 1, 28, 28)


def _resnet(
    batch_size: int, *, bottleneck: bool, image_size: int, blocks_per_stage: int | None = None, width: int = 64
) -> _Parts:
    from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

    class Scaled(ResNet):
        """torchvision fixes the first stage's width at 64."""

        def _make_layer(self, block: Any, planes: int, *args: Any, **kwargs: Any) -> nn.Module:
            return super()._make_layer(block, planes * width // 64, *args, **kwargs)

    block, stages = Bottleneck if bottleneck else BasicBlock, [blocks_per_stage] * 4
    norm = partial(nn.GroupNorm, max(1, math.gcd(64, width) // 2))
    model = Scaled(block, stages if blocks_per_stage else [3, 4, 6, 3], num_classes=CLASSES, norm_layer=norm)
    if model.fc.in_features != model.inplanes:
        model.fc = nn.Linear(model.inplanes, CLASSES)
    return _classifier(model, batch_size, 3, image_size, image_size)


def _vit(batch_size: int, *, image_size: int, patch_size: int, width: int, layers: int, heads: int) -> _Parts:
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(
        img_size=image_size, patch_size=patch_size, num_classes=CLASSES, embed_dim=width, depth=layers, num_heads=heads
    )
    return _classifier(model, batch_size, 3, image_size, image_size)


def _gpt2(batch_size: int, *, vocabulary: int, length: int, width: int, layers: int, heads: int) -> _Parts:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=length,
        n_embd=width,
        n_layer=layers,
        n_head=heads,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    batch = _text(vocabulary, batch_size, length)
    return GPT2LMHeadModel(config), batch, _transformers_loss, _next_token_losses


def _bert(batch_size: int, *, vocabulary: int, length: int, width: int, layers: int, heads: int) -> _Parts:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=vocabulary,
        max_position_embeddings=length,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        num_labels=CLASSES,
        pad_token_id=0,
    )
    lengths = torch.randint(length // 2, length, (batch_size,))
    # Padding to the longest row leaves one row full, so the samples disagree on whether they need a mask.
    lengths[0] = length
    mask = (torch.arange(length) < lengths[:, None]).long()
    batch = {
        "input_ids": torch.randint(1, vocabulary, (batch_size, length)) * mask,
        "attention_mask": mask,
        "labels": torch.randint(CLASSES, (batch_size,)),
    }
    return BertForSequenceClassification(config), batch, _transformers_loss, _sequence_losses


def _llama(
    batch_size: int,
    *,
    vocabulary: int,
    length: int,
    width: int,
    layers: int,
    heads: int,
    kv_heads: int,
    mlp_width: int,
    rank: int,
) -> _Parts:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        max_position_embeddings=length,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = get_peft_model(
        LlamaForCausalLM(config), LoraConfig(r=rank, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # it starts at zero, which would leave lora_A no gradient to check
            nn.init.normal_(parameter, std=config.initializer_range)
    return model, _text(vocabulary, batch_size, length), _transformers_loss, _next_token_losses


class _TextLSTM(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0].mean(1))


def _lstm(batch_size: int, *, vocabulary: int, length: int, width: int, layers: int) -> _Parts:
    batch = {"inputs": torch.randint(vocabulary, (batch_size, length)), "labels": torch.randint(CLASSES, (batch_size,))}
    return _TextLSTM(vocabulary, width, layers), batch, *_CLASSIFIER_LOSSES


_BUILDERS: dict[str, Callable[..., _Parts]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "resnet": partial(_resnet, bottleneck=False),
    "resnet50": partial(_resnet, bottleneck=True),
    "vit": _vit,
    "gpt2": _gpt2,
    "bert": _bert,
    "llama": _llama,
    "lstm": _lstm,
}
