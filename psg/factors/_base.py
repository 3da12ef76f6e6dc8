"""What every factor can do."""

import abc
from typing import Any

import torch
from torch import Tensor

from psg._errors import PsgValueError
from psg.factors._backend import Backend
from psg_kernels.product import Window


class Factor(abc.ABC):
    shape: tuple[int, ...]
    """The shape of the gradients that it stands for, [B, *parameter's shape]."""

    @abc.abstractmethod
    def _write(self, samples: slice, out: Tensor, accumulate: bool, backend: Backend) -> None:
        """Materialises the gradients of `samples` into `out`, or adds them to it."""

    def _expect(self, holds: bool, layout: str, *tensors: Tensor) -> None:
        # Kernels trust these shapes, and would read out of bounds.
        if not holds or any(tensor.device != tensors[0].device for tensor in tensors):
            found = ", ".join(f"{list(tensor.shape)} on {tensor.device}" for tensor in tensors)
            raise PsgValueError(f"{type(self).__name__.lstrip('_')} takes {layout} on one device, but got {found}")


class ProductFactor(Factor):
    """A sum over tokens of outer products, in the form of `psg_kernels.product`."""

    _g: Tensor
    _x: Tensor
    _window: Window

    @abc.abstractmethod
    def _like(self, g: Tensor, x: Tensor, groups: int) -> "ProductFactor":
        """The same kind of factor on other operands."""


def take(tensor: Tensor, samples: slice) -> Tensor:
    """`tensor[samples]`, without the cost of a view where that is all of them."""
    return tensor if samples.stop - samples.start == tensor.shape[0] else tensor[samples]


def same_dtype(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.dtype == b.dtype:
        return a, b
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def write(gradient: Any, samples: slice, out: Tensor, accumulate: bool, backend: Backend) -> None:
    """Materialises `samples` of a factor or of a dense gradient."""
    if isinstance(gradient, Factor):
        gradient._write(samples, out, accumulate, backend)
    elif accumulate:
        out.add_(take(gradient, samples))
    else:
        out.copy_(take(gradient, samples))
