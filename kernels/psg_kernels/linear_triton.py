"""Triton kernels for the per-sample gradients of linear layers, and of biases."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _channels, _launch, _staging
from psg_kernels._device_functions import STREAM_STAGES, dot, unpack_strides, widen, write
from psg_kernels._launch import cdiv, fit, launch, layout, operand

# A tile with fewer rows cannot use Hopper's wgmma, so such a product (LoRA's first factor) is transposed.
_WARP_GROUP_ROWS = 64


def outer(g: Tensor, a: Tensor, out: Tensor, *, accumulate: bool) -> None:
    """`out[b] (+)= g[b].T @ a[b]` for g [B, T, p], a [B, T, d] and out [B, p, d]."""
    outer_at(torch.backends.cuda.matmul.fp32_precision, g, a, out, accumulate=accumulate)


def outer_at(fp32_precision: str, g: Tensor, a: Tensor, out: Tensor, *, accumulate: bool) -> None:
    """`outer` at a given setting of torch's. A 1 x 1 convolution is the same product, but follows cuDNN's."""
    if g.numel() == 0 or a.numel() == 0:
        if not accumulate:
            out.zero_()
        return
    (B, T, p), d = g.shape, a.shape[2]
    arch = _launch.architecture(g.device)
    if T == 1:
        tiles, options = _plan_rank_one(arch, p, d)
        launch(rank_one_kernel, B * tiles, *operand(g), *operand(a), *operand(out), ACCUMULATE=accumulate, **options)
        return
    if p < _WARP_GROUP_ROWS <= d:
        g, a, out, p, d = a, g, out.mT, d, p
    kind = _launch.operand_kind(arch, g.dtype, fp32_precision)
    g, a = _staging.copies(layout(g), layout(a), taps=1, groups=1, gathers=False).apply(g, a)
    read = g.shape[2], a.shape[2]
    tiles, parts, options = _plan_outer(arch, kind, T, p, d, read, g.stride(1) == 1 or a.stride(1) == 1)
    written = _launch.destination(out, parts)
    operands = (*operand(g), *operand(a), *operand(written))
    launch(outer_kernel, B * parts * tiles, *operands, ACCUMULATE=accumulate and parts == 1, **options)
    _launch.combine(written, out, accumulate)


def channel_sum(g: Tensor, out: Tensor, *, accumulate: bool) -> None:
    """`out[b, c] (+)= g[b, :, c, :].sum()` for g [B, N, C, S] and out [B, C]."""
    if g.numel() == 0:
        if not accumulate:
            out.zero_()
        return
    B, N, C, S = g.shape
    swap, parts, programs, options = _channels.plan(_launch.architecture(g.device), N, C, S, g.stride()[1:])
    written = _launch.destination(out, parts)
    operands = (*operand(g.transpose(1, 3) if swap else g), *operand(written))
    launch(channel_sum_kernel, B * programs, *operands, ACCUMULATE=accumulate and parts == 1, **options)
    _launch.combine(written, out, accumulate)


@functools.lru_cache(maxsize=1024)
def _plan_rank_one(arch: str, p: int, d: int) -> tuple[int, dict[str, Any]]:
    width, area = (1024, 1 << 19) if arch == "interpreter" else (256, 4096)
    block_d = fit(d, width)
    block_p = fit(p, area // block_d)
    return cdiv(p, block_p) * cdiv(d, block_d), {"P": p, "D": d, "BLOCK_P": block_p, "BLOCK_D": block_d}


@functools.lru_cache(maxsize=1024)
def _plan_outer(
    arch: str, kind: str, T: int, p: int, d: int, read: tuple[int, int], t_is_contiguous: bool
) -> tuple[int, int, dict[str, Any]]:
    tile = _launch.MATMUL_TILES[arch][kind]
    block_p, block_d = fit(p, tile.rows, 16), fit(d, tile.columns, 16)
    # Two depths only, so that sequences of every length share a few compiled kernels.
    block_t = 16 if T <= 16 else tile.depth
    odd_rows = T % 2 if t_is_contiguous else read[0] % 2 or read[1] % 2
    if odd_rows and arch != "interpreter":
        # Such rows are loaded element by element into registers, and a deep tile would spill.
        block_t = min(block_t, 32)
    tiles = cdiv(p, block_p) * cdiv(d, block_d)
    parts, steps = _launch.split(cdiv(T, block_t), tiles)
    options = {
        "T": T,
        "parts": parts,
        "steps": _launch.loop_bound(steps),
        "P": p,
        "D": d,
        "P_READ": read[0],
        "D_READ": read[1],
        # A wide load needs a mask that is known to be the same across it.
        "T_UNIT": math.gcd(T, 8) if t_is_contiguous else 1,
        "BLOCK_P": block_p,
        "BLOCK_D": block_d,
        "BLOCK_T": block_t,
        "PRECISION": "tf32" if kind == "tf32" else "ieee",
        "num_warps": tile.num_warps if block_p * block_d == tile.rows * tile.columns else 4,
        "num_stages": tile.num_stages,
    }
    return tiles, parts, options


@triton.jit(do_not_specialize=["T", "parts", "steps"])
def outer_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    a: tl.tensor,
    a_codes: tl.tuple,
    A_UNITS: tl.constexpr,
    out: tl.tensor,
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    T: tl.tensor,
    parts: tl.tensor,
    steps: tl.tensor,
    P: tl.constexpr,
    D: tl.constexpr,
    P_READ: tl.constexpr,
    D_READ: tl.constexpr,
    T_UNIT: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PRECISION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    g_b, g_t, g_p = unpack_strides(g_codes, G_UNITS)
    a_b, a_t, a_d = unpack_strides(a_codes, A_UNITS)
    out_b, out_p, out_d = unpack_strides(out_codes, OUT_UNITS)
    tiles_p, tiles_d = (P + BLOCK_P - 1) // BLOCK_P, (D + BLOCK_D - 1) // BLOCK_D
    part, tile = tl.program_id(0) // (tiles_p * tiles_d), tl.program_id(0) % (tiles_p * tiles_d)
    # Neighbouring programs cover the narrower operand, which then stays in L2 while the wider one is read once.
    if P > D:
        tile_p, tile_d = tile // tiles_d, tile % tiles_d
    else:
        tile_p, tile_d = tile % tiles_p, tile // tiles_p
    p = tile_p * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    d = tile_d * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    t = tl.arange(0, BLOCK_T)

    b, start = part // parts, (part % parts * steps).to(tl.int64) * BLOCK_T
    g += b * g_b + start * g_t
    a += b * a_b + start * a_t
    g_offsets, a_offsets = p * g_p + t[None, :] * g_t, t[:, None] * a_t + d * a_d
    remaining = (T // T_UNIT * T_UNIT - start).to(T.dtype)
    total = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
    tl.assume(steps > 0)  # with a path around the loop, Triton 3.6's ptxas waits for each wgmma
    for _ in range(steps):
        g_tile = tl.load(g + g_offsets, (p < P_READ) & (t[None, :] < remaining), other=0.0)
        a_tile = tl.load(a + a_offsets, (t[:, None] < remaining) & (d < D_READ), other=0.0)
        total = dot(g_tile, a_tile, total, PRECISION)
        g += BLOCK_T * g_t
        a += BLOCK_T * a_t
        remaining -= BLOCK_T
    write(out + part * out_b + p * out_p + d * out_d, total, (p < P) & (d < D), ACCUMULATE)


@triton.jit
def rank_one_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    a: tl.tensor,
    a_codes: tl.tuple,
    A_UNITS: tl.constexpr,
    out: tl.tensor,
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """T = 1: one product for each value written, so the tiles follow the rows of `out` and there is no dot."""
    g_b, _, g_p = unpack_strides(g_codes, G_UNITS)
    a_b, _, a_d = unpack_strides(a_codes, A_UNITS)
    out_b, out_p, out_d = unpack_strides(out_codes, OUT_UNITS)
    tiles_p, tiles_d = (P + BLOCK_P - 1) // BLOCK_P, (D + BLOCK_D - 1) // BLOCK_D
    b, tile = tl.program_id(0) // (tiles_p * tiles_d), tl.program_id(0) % (tiles_p * tiles_d)
    p = tile // tiles_d * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    d = tile % tiles_d * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    column = widen(tl.load(g + b * g_b + p * g_p, p < P, other=0.0))
    row = widen(tl.load(a + b * a_b + d * a_d, d < D, other=0.0))
    write(out + b * out_b + p * out_p + d * out_d, column * row, (p < P) & (d < D), ACCUMULATE)


@triton.jit(do_not_specialize=["outer", "inner", "parts", "steps"])
def channel_sum_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    out: tl.tensor,
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    outer: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    steps: tl.tensor,
    C: tl.constexpr,
    INNER_UNIT: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_I: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    g_b, g_o, g_c, g_i = unpack_strides(g_codes, G_UNITS)
    out_b, out_c = unpack_strides(out_codes, OUT_UNITS)
    tiles = (C + BLOCK_C - 1) // BLOCK_C
    part = tl.program_id(0) // tiles
    c = tl.program_id(0) % tiles * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    inner = inner // INNER_UNIT * INNER_UNIT
    steps_per_row = (inner - 1) // BLOCK_I + 1

    g += part // parts * g_b + c * g_c
    total = tl.full((BLOCK_C, BLOCK_I), 0.0, tl.float32)
    for offset in tl.range(steps, num_stages=STREAM_STAGES):
        step = part % parts * steps + offset
        o, i = step // steps_per_row, step % steps_per_row * BLOCK_I + tl.arange(0, BLOCK_I)[None, :]
        mask = (c < C) & (i < tl.where(o < outer, inner, 0))
        total += widen(tl.load(g + o * g_o + i * g_i, mask, other=0.0))
    write(out + part * out_b + c * out_c, tl.sum(total, 1, keep_dims=True), c < C, ACCUMULATE)
