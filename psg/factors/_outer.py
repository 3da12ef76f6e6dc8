"""The factor of a linear map."""

import math

from torch import Tensor

from psg.factors._backend import Backend, Kernel
from psg.factors._base import ProductFactor, same_dtype, take
from psg_kernels import linear
from psg_kernels.product import Window

OUTER = Kernel(linear.outer)
_LINEAR = Window()


class Outer(ProductFactor):
    """The sum over tokens of outer products: `left` [B, ..., p] and `right` [B, ..., d] stand for [B, p, d].

    For `y = x @ w.T` the weight's factor is `Outer(grad_y, x)`.
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self._expect(left.ndim > 1 and left.shape[:-1] == right.shape[:-1], "[B, ..., p] and [B, ..., d]", left, right)
        self.shape = (left.shape[0], left.shape[-1], right.shape[-1])
        g, x = same_dtype(left, right)
        if g.ndim != 3:
            lead = (len(g), math.prod(g.shape[1:-1]))
            g, x = g.reshape(*lead, self.shape[1]), x.reshape(*lead, self.shape[2])
        self._g, self._x, self._window = g, x, _LINEAR

    def _write(self, samples: slice, out: Tensor, accumulate: bool, backend: Backend) -> None:
        backend.run(OUTER, (take(self._g, samples), take(self._x, samples)), (out,), accumulate=accumulate)

    def _like(self, g: Tensor, x: Tensor, groups: int) -> "Outer":
        return Outer(g, x)
