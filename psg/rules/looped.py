"""Ops for which PyTorch's batch rule gives other gradients than the op itself. These run once for each sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from psg.rules._common import Dims, sample_by_sample
from psg.transforms.registry import VmapInfo, register_vmap


def _loop_when(applies: Callable[..., bool], *ops: Callable[..., Any]) -> None:
    def register(op: Callable[..., Any]) -> None:
        @register_vmap(op)
        def looped(info: VmapInfo, in_dims: Dims, input: Any, *args: Any, **kwargs: Any) -> Any:
            if not applies(input, *args, **kwargs):
                return NotImplemented
            return sample_by_sample(op, info, in_dims, input, *args, **kwargs)

    for op in ops:
        register(op)


def _differentiable_full_reduction(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    return input.requires_grad and not args and not kwargs


# Over a whole tensor these share the gradient among ties. PyTorch's rules reduce along an axis, which picks one.
_loop_when(
    _differentiable_full_reduction,
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("max", "min", "median", "nanmedian")),
)

# PyTorch's rule scatters copies of the source, each of which gets the whole gradient.
_loop_when(lambda *args, **kwargs: True, torch.select_scatter, Tensor.select_scatter)
