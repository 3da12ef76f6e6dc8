"""The layers of the GPU benchmark's models, as the kernels see them."""

from typing import Any, NamedTuple


class Linear(NamedTuple):
    batch_size: int
    tokens: int
    p: int
    d: int
    tied: bool = False  # an embedding shares the weight


class Conv(NamedTuple):
    batch_size: int
    c_in: int
    c_out: int
    size: int  # of the square input
    kernel: int
    stride: int = 1
    channels_last: bool = False


class Norm(NamedTuple):
    """Its input is [B, N, C, S]. A bias of the same width sums the same shape."""

    batch_size: int
    rows: int
    channels: int
    positions: int = 1
    groups: int = 1


class Embedding(NamedTuple):
    batch_size: int
    tokens: int
    vocabulary: int
    d: int


class Stored(NamedTuple):
    """Materialised gradients of several parameters of one shape."""

    batch_size: int
    parameters: int
    values: int


Layer = Linear | Conv | Norm | Embedding | Stored

# BERT-base's blocks have the shapes of GPT-2's, and GPT-2's layers keep their weights transposed.
LAYERS: dict[str, Layer] = {
    "gpt2-128 qkv": Linear(64, 128, 768, 2304),
    "gpt2-128 head": Linear(64, 128, 50257, 768, tied=True),
    "gpt2-128 norm": Norm(64, 128, 768),
    "gpt2-128 biases": Stored(64, 74, 768),
    "gpt2-1024 projection": Linear(16, 1024, 768, 768),
    "gpt2-1024 mlp": Linear(16, 1024, 768, 3072),
    "gpt2-1024 head": Linear(16, 1024, 50257, 768, tied=True),
    "gpt2-1024 norm": Norm(16, 1024, 768),
    "gpt2-1024 stored": Stored(16, 1, 768 * 768),
    "bert query": Linear(64, 128, 768, 768),
    "bert mlp": Linear(64, 128, 3072, 768),
    "bert embedding": Embedding(64, 128, 30522, 768),
    "vit patches": Conv(64, 3, 768, 224, 16, stride=16),
    "vit mlp": Linear(64, 197, 3072, 768),
    "vit head": Linear(64, 1, 1000, 768),
    "resnet18 3x3 at 32": Conv(256, 64, 64, 32, 3),  # with the stem that CIFAR-10 usually gets
    "resnet18 3x3 at 8": Conv(512, 64, 64, 8, 3),
    "resnet18 3x3 at 2": Conv(512, 256, 256, 2, 3),
    "resnet18 norm": Norm(512, 1, 64, 8 * 8, groups=32),
    "resnet50 stem": Conv(64, 3, 64, 224, 7, stride=2),
    "resnet50 1x1 at 56": Conv(64, 64, 256, 56, 1),
    "resnet50 3x3 at 28": Conv(64, 128, 128, 28, 3),
    "resnet50 3x3 at 14": Conv(64, 256, 256, 14, 3),
    "resnet50 3x3 at 14, channels-last": Conv(64, 256, 256, 14, 3, channels_last=True),
    "resnet50 1x1 at 7": Conv(64, 512, 2048, 7, 1),
    "resnet50 norm": Norm(64, 1, 256, 56 * 56, groups=32),
    "llama lora A": Linear(16, 512, 16, 2048),
    "llama lora B": Linear(16, 512, 2048, 16),
}


def toy(layer: Layer) -> Layer:
    """The same kind of layer, small enough for Triton's interpreter."""
    most = {"batch_size": 2, "tokens": 17, "kernel": 3, "stride": 2, "groups": 2}
    sizes: dict[str, Any] = {name: min(n, most.get(name, 6)) for name, n in layer._asdict().items()}
    return layer._replace(**sizes)
