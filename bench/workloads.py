"""The models and batches that are measured: stock library models with seeded random weights and no dropout.

Each builder imports its own library, because those imports take seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.config import Config

Batch = dict[str, Tensor]
Grads = dict[str, Tensor]
LossFn = Callable[[Callable, Batch], Tensor]
_Parts = tuple[nn.Module, Batch, LossFn]

CLASSES = 10


@dataclass(frozen=True)
class Workload:
    """`loss_fn(model, batch)` sums over samples, so it is both one sample's loss and a plain step's."""

    name: str
    kind: str
    model: nn.Module
    batch: Batch
    loss_fn: LossFn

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
    def result_bytes(self) -> int:
        """The size of all per-sample gradients."""
        return self.batch_size * sum(p.nbytes for p in self.parameters.values())

    def samples(self, start: int, stop: int) -> Batch:
        return {key: tensor[start:stop] for key, tensor in self.batch.items()}


def build(name: str, config: Config) -> Workload:
    """Build one of the config's workloads on its device. The same config gives the same weights and batch."""
    spec = config.workload(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model, batch, loss_fn = _BUILDERS[spec.model](spec.batch_size, **spec.sizes)
    batch = {key: tensor.to(config.device) for key, tensor in batch.items()}
    return Workload(name, spec.model, model.to(config.device).train(), batch, loss_fn)


def _classifier_loss(model: Callable, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["inputs"]), batch["labels"], reduction="sum")


def _transformers_loss(model: Callable, batch: Batch) -> Tensor:
    # The model's own loss is a mean, in which every sample has the same number of targets.
    return model(**batch).loss * len(batch["labels"])


def _classifier(model: nn.Module, *input_shape: int) -> _Parts:
    batch = {"inputs": torch.randn(input_shape), "labels": torch.randint(CLASSES, input_shape[:1])}
    return model, batch, _classifier_loss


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


def _resnet(batch_size: int, *, image_size: int, blocks_per_stage: int) -> _Parts:
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [blocks_per_stage] * 4, num_classes=CLASSES, norm_layer=partial(nn.GroupNorm, 32))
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
    tokens = torch.randint(vocabulary, (batch_size, length))
    # A tokenizer returns a mask even when nothing is padded.
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    return GPT2LMHeadModel(config), batch, _transformers_loss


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
    return BertForSequenceClassification(config), batch, _transformers_loss


_BUILDERS: dict[str, Callable[..., _Parts]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "resnet": _resnet,
    "vit": _vit,
    "gpt2": _gpt2,
    "bert": _bert,
}
