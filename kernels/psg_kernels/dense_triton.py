"""Triton kernels for reductions of stored gradients x [B, L, n], for L parameters of n values each.

n is no constant of the kernels, since which small gradients are pooled into one row may change with the batch size.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch
from psg_kernels._device_functions import STREAM_STAGES, unpack_strides, weigh, widen, write
from psg_kernels._launch import cdiv, fit, launch, operand


def square_norms(x: Tensor, out: Tensor) -> None:
    """`out[b, l] = (x[b, l] ** 2).sum()` in float64, where squares neither overflow nor underflow."""
    B, L, n = x.shape
    area = 1 << 16 if _launch.architecture(x.device) == "interpreter" else 1024
    block_n = fit(n, area)
    block_l = fit(L, area // block_n)
    parts, steps = _launch.split(cdiv(n, block_n), cdiv(L, block_l))
    written = _launch.destination(out, parts)
    arguments = (*operand(x), *operand(written), L, parts, _launch.loop_bound(steps))
    launch(
        square_norms_kernel,
        B * parts * cdiv(L, block_l),
        *arguments,
        n=n,
        N_UNIT=math.gcd(n, 8),
        BLOCK_L=block_l,
        BLOCK_N=block_n,
    )
    _launch.combine(written, out, accumulate=False)


def weighted_sum(x: Tensor, weights: Tensor, total: Tensor, *, accumulate: bool) -> None:
    """`total[l] (+)= sum over b of weights[b, l] * x[b, l]`. Where a weight is zero, x may hold anything."""
    B, L, n = x.shape
    block_b, block_n = (64, fit(n, 4096)) if _launch.architecture(x.device) == "interpreter" else (16, fit(n, 128))
    arguments = (*operand(x), *operand(weights), *operand(total[None]), B, _launch.loop_bound(cdiv(B, block_b)))
    programs = L * cdiv(n, block_n)
    launch(
        weighted_sum_kernel,
        programs,
        *arguments,
        n=n,
        N_UNIT=math.gcd(n, 8),
        BLOCK_B=block_b,
        BLOCK_N=block_n,
        ACCUMULATE=accumulate,
    )


@triton.jit(do_not_specialize=["L", "parts", "steps", "n"])
def square_norms_kernel(
    x: tl.tensor,
    x_codes: tl.tuple,
    X_UNITS: tl.constexpr,
    out: tl.tensor,
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    L: tl.tensor,
    parts: tl.tensor,
    steps: tl.tensor,
    n: tl.tensor,
    N_UNIT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    x_b, x_l, x_n = unpack_strides(x_codes, X_UNITS)
    out_b, out_l = unpack_strides(out_codes, OUT_UNITS)
    n = n // N_UNIT * N_UNIT  # a wide load needs a mask that is known to be the same across it
    tiles = (L - 1) // BLOCK_L + 1
    part = tl.program_id(0) // tiles
    layer = tl.program_id(0) % tiles * BLOCK_L + tl.arange(0, BLOCK_L)[:, None]
    x += part // parts * x_b + layer * x_l
    total = tl.full((BLOCK_L, BLOCK_N), 0.0, tl.float64)
    for step in tl.range(steps, num_stages=STREAM_STAGES):
        i = (part % parts * steps + step).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        values = widen(tl.load(x + i * x_n, (layer < L) & (i < n), other=0.0)).to(tl.float64)
        total += values * values
    tl.store(out + part * out_b + layer * out_l, tl.sum(total, 1, keep_dims=True), layer < L)


@triton.jit(do_not_specialize=["B", "steps", "n"])
def weighted_sum_kernel(
    x: tl.tensor,
    x_codes: tl.tuple,
    X_UNITS: tl.constexpr,
    weights: tl.tensor,
    weights_codes: tl.tuple,
    WEIGHTS_UNITS: tl.constexpr,
    out: tl.tensor,
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    B: tl.tensor,
    steps: tl.tensor,
    n: tl.tensor,
    N_UNIT: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    x_b, x_l, x_n = unpack_strides(x_codes, X_UNITS)
    weights_b, weights_l = unpack_strides(weights_codes, WEIGHTS_UNITS)
    _, out_l, out_n = unpack_strides(out_codes, OUT_UNITS)
    n = n // N_UNIT * N_UNIT
    tiles = ((n - 1) // BLOCK_N + 1).to(tl.int32)
    layer = tl.program_id(0) // tiles
    i = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.full((BLOCK_B, BLOCK_N), 0.0, tl.float32)
    for step in tl.range(steps, num_stages=STREAM_STAGES):
        b = step * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]
        values = widen(tl.load(x + b * x_b + layer * x_l + i * x_n, (b < B) & (i < n), other=0.0))
        total += weigh(values, tl.load(weights + b * weights_b + layer * weights_l, b < B, other=0.0))
    write(out + layer * out_l + i * out_n, tl.sum(total, 0, keep_dims=True), i < n, ACCUMULATE)
