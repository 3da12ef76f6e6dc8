"""The factor of a bias."""

import math

from torch import Tensor

from psg.factors._backend import Backend, Kernel
from psg.factors._base import Factor, take
from psg_kernels import linear

CHANNEL_SUM = Kernel(linear.channel_sum)


class ChannelSum(Factor):
    """`grad` [B, ...] summed over all axes but the first and `dim`, which has C entries. It stands for [B, C]."""

    def __init__(self, grad: Tensor, dim: int = -1) -> None:
        self._expect(dim != 0 and abs(dim) < grad.ndim, f"[B, ...] with an axis {dim} other than B", grad)
        self.shape = (grad.shape[0], grad.shape[dim])
        self._grad, self._dim = grad, dim % grad.ndim

    def _write(self, samples: slice, out: Tensor, accumulate: bool, backend: Backend) -> None:
        shape, dim = self._grad.shape, self._dim
        layout = (out.shape[0], math.prod(shape[1:dim]), shape[dim], math.prod(shape[dim + 1 :]))
        backend.run(CHANNEL_SUM, (take(self._grad, samples).reshape(layout),), (out,), accumulate=accumulate)
