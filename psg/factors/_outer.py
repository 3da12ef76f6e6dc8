"""The factor of a linear map."""

import math

from torch import Tensor

from psg.factors._backend import Backend, Kernel
from psg.factors._base import Factor, same_dtype, take
from psg_kernels import linear

OUTER = Kernel(linear.outer)


class Outer(Factor):
    """The sum over tokens of outer products: `left` [B, ..., p] and `right` [B, ..., d] stand for [B, p, d].

    For `y = x @ w.T` the weight's factor is `Outer(grad_y, x)`.
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self._expect(left.ndim > 1 and left.shape[:-1] == right.shape[:-1], "[B, ..., p] and [B, ..., d]", left, right)
        self.shape = (left.shape[0], left.shape[-1], right.shape[-1])
        self._left, self._right = left, right

    def _write(self, samples: slice, out: Tensor, accumulate: bool, backend: Backend) -> None:
        lead = (out.shape[0], math.prod(self._left.shape[1:-1]))
        g, a = same_dtype(take(self._left, samples), take(self._right, samples))
        if g.ndim != 3:
            g, a = g.reshape(*lead, self.shape[1]), a.reshape(*lead, self.shape[2])
        backend.run(OUTER, (g, a), (out,), accumulate=accumulate)
