"""The factor of a linear map."""

import functools
import math

from torch import Tensor

from psg.factors._backend import Backend, Kernel
from psg.factors._base import ProductFactor, same_dtype, take
from psg_kernels import linear
from psg_kernels.product import Window

OUTER = Kernel(linear.outer)


class Outer(ProductFactor):
    """The sum over tokens of outer products: `left` [B, ..., p] and `right` [B, ..., d] stand for [B, p, d].

    For `y = x @ w.T` the weight's factor is `Outer(grad_y, x)`.
    """

    _window = Window()

    def __init__(self, left: Tensor, right: Tensor) -> None:
        shape, other = left.shape, right.shape
        self._expect(len(shape) > 1 and shape[:-1] == other[:-1], "[B, ..., p] and [B, ..., d]", left, right)
        self.shape = (shape[0], shape[-1], other[-1])

    @functools.cached_property
    def _operands(self) -> tuple[Tensor, Tensor]:
        (size, p, d), (g, x) = self.shape, same_dtype(*self._tensors)
        tokens = math.prod(g.shape[1:-1])
        return (g, x) if g.ndim == 3 else (g.reshape(size, tokens, p), x.reshape(size, tokens, d))

    def _write(self, samples: slice, out: Tensor, accumulate: bool, backend: Backend) -> None:
        g, x = self._operands
        backend.run(OUTER, (take(g, samples), take(x, samples)), (out,), accumulate=accumulate)

    def _like(self, g: Tensor, x: Tensor, groups: int) -> "Outer":
        return Outer(g, x)
