"""The styles of clipping: their arguments, the weight that each gives a sample, and the bound that follows."""

import functools
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from psg import _call
from psg._errors import PsgTypeError, PsgValueError
from psg.transforms.job import Job
from psg_kernels import _capture
from psg_kernels._blocks import wide

_STYLES = ("flat", "per_layer", "automatic")
_STABILITY = 0.01  # of automatic clipping


class Clipping:
    def __init__(self, job: Job, style: Any, max_grad_norm: Any) -> None:
        if not isinstance(style, str) or style not in _STYLES:
            raise PsgValueError(f"clipping must be 'flat', 'per_layer' or 'automatic', not {style!r}")
        self.per_layer, self._automatic = style == "per_layer", style == "automatic"
        narrowest = min({wide(p.dtype).to_real() for p in job.parameters.values()}, key=lambda dtype: dtype.itemsize)
        self._bounds: dict[str, float] | None = None
        if isinstance(max_grad_norm, Mapping):
            if not self.per_layer:
                raise PsgTypeError(f"a max_grad_norm for each parameter needs clipping='per_layer', not {style!r}")
            _call.check_names(job, max_grad_norm, "max_grad_norm", "bounds")
            self._bounds = {n: _checked(max_grad_norm[n], f"max_grad_norm[{n!r}]", narrowest) for n in job.parameters}
            self.sensitivity = math.hypot(*self._bounds.values())
            return
        self.sensitivity = _checked(max_grad_norm, "max_grad_norm", narrowest)
        if self._automatic and self.sensitivity / _STABILITY > torch.finfo(narrowest).max:
            raise PsgValueError(
                f"clipping='automatic' scales every gradient to about max_grad_norm, so {max_grad_norm} is too large"
            )
        self._bound = self.sensitivity / math.sqrt(len(job.parameters) if self.per_layer else 1)

    def weights(self, squares: Tensor, names: tuple[str, ...], dtype: torch.dtype) -> Tensor:
        """From squared norms [B, 1], or under "per_layer" [B, len(names)]. Zero where `dtype` has no finite norm."""
        norms = squares.sqrt()
        bounds = self._bound if self._bounds is None else _row(tuple(map(self._bounds.get, names)), norms)
        weights = bounds / (norms + _STABILITY) if self._automatic else (bounds / norms).clamp_(max=1)
        return torch.where(norms <= torch.finfo(dtype).max, weights, 0)


def _row(bounds: tuple[Any, ...], like: Tensor) -> Tensor:
    if _capture.is_capturing(like.device):  # a graph may outlive the cache
        return torch.cat([like.new_full((1,), bound) for bound in bounds])
    return _on_device(bounds, like.dtype, like.device)


@functools.lru_cache(maxsize=1024)
def _on_device(bounds: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(bounds, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _checked(bound: Any, argument: str, dtype: torch.dtype) -> float:
    if isinstance(bound, Tensor) and bound.numel() == 1:
        bound = bound.item()
    if not isinstance(bound, numbers.Real) or isinstance(bound, bool):
        raise PsgTypeError(f"{argument} must be a positive number, not {bound!r}")
    if not bound > 0:  # type: ignore[operator]
        raise PsgValueError(f"{argument} must be a positive number, not {bound}")
    # Below this, values near the bound or their squares are rounded too coarsely for it to hold.
    least = 1e-30 if dtype == torch.float32 else 1e-140
    if bound < least:
        raise PsgValueError(f"{argument} is {bound}, but sums in {dtype} cannot keep a bound below {least}")
    return math.inf if isinstance(bound, int) and bound > sys.float_info.max else float(bound)
