"""Per-sample gradients of a convolution's weight, in plain torch."""

import math

import torch.nn.functional as F
from torch import Tensor

from psg_kernels._blocks import blocks, store
from psg_kernels.linear import outer

Ints = tuple[int, ...]


def weight_grads(
    g: Tensor, x: Tensor, out: Tensor, *, stride: Ints, padding: Ints, dilation: Ints, groups: int, accumulate: bool
) -> None:
    """`out[b, co, ci, k] (+)= sum over n, o of g[b, n, co, o] * x[b, n, ci, o * stride - padding + k * dilation]`.

    g is [B, N, Cout, *O], x is [B, N, Cin, *I] and out is [B, Cout, Cin / groups, *K], with ci counted within co's
    group. Positions outside x read as zero, so `padding` is the left padding alone and O follows from g.
    """
    if not (g.numel() and x.numel() and out.numel()):
        if not accumulate:
            out.zero_()
        return
    positions, kernel = tuple(g.shape[3:]), tuple(out.shape[3:])
    tokens, p, d = g.shape[1] * math.prod(positions), g.shape[2] // groups, math.prod(out.shape[2:])
    for rows in blocks(out, groups * tokens * d):
        patches = _patches(x[rows], positions, kernel, stride, padding, dilation).reshape(-1, d, tokens)
        grads = g[rows].transpose(1, 2).reshape(-1, p, tokens)
        target = out[rows]
        if target.is_contiguous():
            outer(grads.mT, patches.mT, target.view(-1, p, d), accumulate=accumulate)
        else:
            store(target, grads.bmm(patches.mT).view(target.shape), accumulate)


def _patches(x: Tensor, positions: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Tensor:
    """The view [B, Cin, *K, N, *O] of x, padded with zeros."""
    pads: list[int] = []
    for size, o, k, s, left, d in zip(x.shape[3:], positions, kernel, stride, padding, dilation, strict=True):
        pads[:0] = left, max(0, (o - 1) * s + (k - 1) * d + 1 - left - size)
    if any(pads):
        x = F.pad(x, pads)
    batch, row, channel, *steps = x.stride()
    taps = (step * d for step, d in zip(steps, dilation, strict=True))
    hops = (step * s for step, s in zip(steps, stride, strict=True))
    return x.as_strided((x.shape[0], x.shape[2], *kernel, x.shape[1], *positions), (batch, channel, *taps, row, *hops))
