"""Tokens whose output gradient is zero: padding, masked labels, and all but one token before a pooled head.

The torch reductions leave them out on a CPU. Elsewhere, finding them would wait for the device.
"""

import numpy as np
from torch import Tensor

_WORTH_LOOKING = 1 << 24  # multiplications in the product
_PROBE = 16  # columns, which fill one cache line
_MOST_LIVE = 0.85  # above this share, copying the other tokens costs what it saves


def live_tokens(g: Tensor, x: Tensor, *, in_any_sample: bool = False) -> Tensor | None:
    """For a linear layer's g [B, T, p]: a mask [B, T] or [T] of the rows that are not all zero, if it pays."""
    if not g.is_cpu or g.ndim != 3 or g.shape[1] == 1 or g.numel() * x.shape[2] < _WORTH_LOOKING:
        return None
    if _is_mostly_live(g[:, :, 0] != 0):
        return None
    rows = g.transpose(0, 1) if in_any_sample else g[:, :, None]
    live = rows[..., :_PROBE].abs().sum((-2, -1)) != 0
    if _is_mostly_live(live):
        return None
    rest = live.logical_not().nonzero(as_tuple=True)
    live[rest] = rows[rest].flatten(1).abs_().amax(1) != 0
    return None if _is_mostly_live(live) else live


def _is_mostly_live(live: Tensor) -> bool:
    return int(np.count_nonzero(live.numpy())) > _MOST_LIVE * live.numel()
