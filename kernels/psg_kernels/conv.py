"""Per-sample gradients of a convolution's weight, in plain torch."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from psg_kernels._blocks import blocks, store
from psg_kernels.linear import outer

Ints = tuple[int, ...]

_WEIGHT_GRAD = {1: conv1d_weight, 2: conv2d_weight, 3: conv3d_weight}


class _Geometry(NamedTuple):
    positions: Ints
    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints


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
    geometry = _Geometry(tuple(g.shape[3:]), tuple(out.shape[3:]), stride, padding, dilation)
    tokens, p, d = g.shape[1] * math.prod(geometry.positions), g.shape[2] // groups, math.prod(out.shape[2:])
    if tokens >= p and _suits_onednn(x, out, geometry, groups):
        # Patches would outweigh the result. So each sample becomes a group of one convolution, which needs none.
        for rows in blocks(out, out[0].numel() + x[0].numel() // 4):
            target, (inputs, grads) = out[rows], (t[rows].transpose(0, 1).flatten(1, 2) for t in (x, g))
            shape = (len(target) * out.shape[1], *out.shape[2:])
            value = _WEIGHT_GRAD[len(stride)](inputs, shape, grads, stride, padding, dilation, len(target) * groups)
            store(target, value.reshape(target.shape), accumulate)
        return
    for rows in blocks(out, groups * tokens * d):
        patches = _patch_matrices(_padded(x[rows], geometry), geometry, groups)
        grads = g[rows].transpose(1, 2).reshape(-1, p, tokens)
        target = out[rows]
        if target.is_contiguous():
            outer(grads.mT, patches, target.view(-1, p, d), accumulate=accumulate)
        else:
            store(target, grads.bmm(patches).view(target.shape), accumulate)


def _suits_onednn(x: Tensor, out: Tensor, geometry: _Geometry, groups: int) -> bool:
    """oneDNN is quick on whole vectors of channels and on small depthwise kernels, and pads both sides alike."""
    if not (x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return False
    depthwise = groups == x.shape[2] == out.shape[1] > 1 and geometry.kernel == (3, 3) and max(geometry.dilation) == 1
    axes = zip(x.shape[3:], *geometry, strict=True)
    symmetric = all(o == (size + 2 * pad - d * (k - 1) - 1) // s + 1 for size, o, k, s, pad, d in axes)
    return symmetric and (depthwise or out.shape[2] % 16 == 0)


def _padded(x: Tensor, geometry: _Geometry) -> Tensor:
    pads: list[int] = []
    for size, o, k, s, left, d in zip(x.shape[3:], *geometry, strict=True):
        pads[:0] = left, max(0, (o - 1) * s + (k - 1) * d + 1 - left - size)
    return F.pad(x, pads) if any(pads) else x


def _windows(x: Tensor, dim: int, geometry: _Geometry, axis: int) -> Tensor:
    """A view of x with `dim` replaced by the positions along spatial `axis`, and their taps as a new last axis."""
    positions, kernel, stride, _, dilation = (values[axis] for values in geometry)
    return x.unfold(dim, (kernel - 1) * dilation + 1, stride).narrow(dim, 0, positions)[..., ::dilation]


def _all_windows(x: Tensor, geometry: _Geometry) -> Tensor:
    """The view [..., *O, *K] of [..., *I]."""
    first = x.ndim - len(geometry.kernel)
    for axis in range(len(geometry.kernel)):
        x = _windows(x, first + axis, geometry, axis)
    return x


def _patch_matrices(x: Tensor, geometry: _Geometry, groups: int) -> Tensor:
    """[B * groups, tokens, Cin / groups * taps] from a padded x.

    A CPU copies slowly where the runs of adjacent values are short, so the order of the copy goes by the shape.
    """
    (batch, rows, channels), axes = x.shape[:3], len(geometry.kernel)
    tokens, taps = rows * math.prod(geometry.positions), math.prod(geometry.kernel)
    positions, kernel = range(3, 3 + axes), range(3 + axes, 3 + 2 * axes)
    width, step = geometry.kernel[-1], geometry.stride[-1]
    if x.is_cpu and groups == 1 and step > 1 and width >= 6:
        # A stride breaks up the runs along positions, so go along the taps.
        if axes == 2 and step < width:
            # With the columns unfolded first, all of a channel's taps are one run.
            columns = _windows(x, 4, geometry, 1).transpose(3, 4).contiguous()
            windows = _windows(columns, 4, geometry, 0).permute(0, 1, 2, 4, 3, 6, 5)
        else:
            windows = _all_windows(x, geometry)
        return windows.permute(0, 1, *positions, 2, *kernel).reshape(batch, tokens, channels * taps)
    if x.is_cpu and rows == 1 and geometry.positions[-1] <= 6:
        # Every run is short, and one flat gather beats the nested loops of a copy.
        plane = torch.arange(math.prod(x.shape[3:]), device=x.device).view(x.shape[3:])
        index = _all_windows(plane, geometry).reshape(tokens, taps).T.flatten()
        values = x.reshape(batch * channels, -1).gather(1, index.expand(batch * channels, -1))
    else:
        values = _all_windows(x, geometry).permute(0, 2, *kernel, 1, *positions)
    return values.reshape(batch * groups, -1, tokens).mT
