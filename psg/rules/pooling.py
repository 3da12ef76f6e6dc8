"""Max pooling on a CPU, where torch's kernel for contiguous images takes one value at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from psg.rules._common import Dims, is_ordinary
from psg.transforms.registry import VmapInfo, register_default
from psg.transforms.torch_internals import level_of, unsafe_view

_LEAST_CHANNELS, _LEAST_VALUES = 8, 1 << 16  # below these, the copy costs more than it saves


def max_pool2d(
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The kernel for channels-last is vectorised, and finds the same places. The result keeps the input's layout."""
    if in_dims[0] is None or any(dim is not None for dim in in_dims[1:]) or not _suits(input):
        return NotImplemented
    if return_indices or dilation not in (1, (1, 1), [1, 1]):  # a dilated window may miss the image altogether
        return NotImplemented
    images = input.detach().flatten(0, -4).contiguous(memory_format=torch.channels_last)
    places = F.max_pool2d(images, kernel_size, stride, padding, 1, ceil_mode, return_indices=True)[1]
    lead = input.shape[:-2]
    return unsafe_view(input.flatten(-2).gather(-1, places.view(*lead, -1)), (*lead, *places.shape[2:])), 0


def _suits(x: Tensor) -> bool:
    if not (x.is_cpu and is_ordinary(x) and x.dtype in (torch.float32, torch.float64) and level_of(x) == -1):
        return False
    return x.ndim in (4, 5) and x.shape[-3] >= _LEAST_CHANNELS and x.numel() >= _LEAST_VALUES and x.is_contiguous()


register_default(F.max_pool2d)(max_pool2d)
register_default(torch.max_pool2d)(max_pool2d)
