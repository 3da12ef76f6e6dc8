"""The factor of a linear map."""

import math

import torch
from torch import Tensor

from psg.factors._backend import Backend, Kernel
from psg.factors._base import Factor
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
        dtype = torch.promote_types(self._left.dtype, self._right.dtype)
        lead = (out.shape[0], math.prod(self._left.shape[1:-1]))
        g, a = (t[samples].reshape(*lead, t.shape[-1]).to(dtype) for t in (self._left, self._right))
        backend.run(OUTER, (g, a), (out,), accumulate=accumulate)
