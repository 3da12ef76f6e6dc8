"""The factors of a normalisation layer's scale and shift."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from psg.factors._backend import Backend, Kernel
from psg.factors._base import Factor, write
from psg_kernels import norm

AFFINE_GRADS = Kernel(norm.affine_grads)

_Operands = tuple[Tensor, Tensor, Tensor | None, Tensor]


def normalized(
    grad: Tensor, input: Tensor, mean: Tensor | None, rstd: Tensor, shape: Sequence[int]
) -> tuple[Factor, Factor]:
    """The factors of the weight and the bias in `(input - mean) * rstd * weight + bias`. One pass computes both.

    `grad` and `input` are [B, N, C, S]. `mean` (None for zero) and `rstd` are [B, N, G], for G equal groups of
    consecutive channels. `shape` is the parameters' own, with C values in all.
    """
    results: list[Tensor] = []
    operands = (grad, input, mean, rstd)
    return _Normalized(operands, shape, results, 0), _Normalized(operands, shape, results, 1)


class _Normalized(Factor):
    def __init__(self, operands: _Operands, shape: Sequence[int], results: list[Tensor], part: int) -> None:
        grad, input, mean, rstd = operands
        fits = grad.ndim == 4 and grad.shape == input.shape and grad.shape[2] == math.prod(shape)
        fits = fits and rstd.ndim == 3 and rstd.shape[:2] == grad.shape[:2] and grad.shape[2] % rstd.shape[2] == 0
        fits = fits and (mean is None or mean.shape == rstd.shape)
        self._expect(fits, "[B, N, C, S] twice and statistics [B, N, G]", *(t for t in operands if t is not None))
        self.shape = (grad.shape[0], *shape)
        self._operands, self._results, self._part = operands, results, part

    def _write(self, samples: slice, out: Tensor, accumulate: bool, backend: Backend) -> None:
        if not self._results:
            grad = self._operands[0]
            both = grad.new_empty((2, *grad.shape[:3:2]), dtype=torch.promote_types(grad.dtype, torch.float32))
            backend.run(AFFINE_GRADS, self._operands, both.unbind())
            self._results += both.view(2, *self.shape).unbind()
        write(self._results[self._part], samples, out, accumulate, backend)
