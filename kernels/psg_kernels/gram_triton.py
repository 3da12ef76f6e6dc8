"""Triton kernels for squared norms from the inner products of tokens. No T x T matrix is ever in memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch, gram
from psg_kernels._device_functions import dot, unpack_strides, widen
from psg_kernels._launch import cdiv, fit, launch, operand
from psg_kernels._product_triton import describe, full_precision, load_g, load_x
from psg_kernels.product import Window

_UNDERFLOW = tl.constexpr(gram.UNDERFLOW[torch.float32])
_RUN = 256


def square_norms(g: Tensor, x: Tensor, out: Tensor, *, window: Window) -> None:
    """`out[b] = (squared norm, mass)` for out [B, 2]: see gram.py."""
    arguments, form, tokens, arch, kind = describe(g, x, window)
    tile = _launch.GRAM_TILES[arch][kind]
    block_t = fit(tokens, tile.rows, 16)
    blocks = cdiv(tokens, block_t)
    parts = form.GROUPS * blocks * (blocks + 1) // 2
    written = _launch.destination(out, parts)
    launch(
        gram_kernel,
        len(g) * parts,
        *arguments,
        *operand(written),
        FORM=form,
        BLOCK_T=block_t,
        BLOCK_K=tile.depth if form.POINTWISE or arch == "interpreter" else 16,
        RUN=8 * _RUN if kind == "half" else _RUN,  # a 16-bit dot adds 16 terms at a time
        PRECISION="ieee" if kind == "half" else full_precision(arch, kind),
        # Gathering patches takes an address for each element, which four warps have no room for.
        num_warps=4 if block_t < tile.rows else tile.num_warps if form.POINTWISE else 8,
        num_stages=tile.num_stages,
    )
    _launch.combine(written, out, accumulate=False)


def cross_terms(g: Tensor, x: Tensor, ids: Tensor, rows: Tensor, out: Tensor) -> None:
    """`out[b] = (inner product, mass)` of `g[b].T @ x[b]` and a table with `rows[b]` [S, d] added at `ids[b]` [S]."""
    (B, T, d), S, arch = x.shape, ids.shape[1], _launch.architecture(g.device)
    precision = full_precision(arch, _launch.operand_kind(arch, x.dtype, torch.backends.cuda.matmul.fp32_precision))
    tile = _launch.GRAM_TILES[arch]["ieee"]
    block = fit(max(T, S), tile.rows, 16)
    parts = cdiv(T, block) * cdiv(S, block)
    written = _launch.destination(out, parts)
    launch(
        cross_kernel,
        B * parts,
        *operand(g),
        *operand(x),
        *operand(ids),
        *operand(rows),
        *operand(written),
        T,
        S,
        D=d,
        BLOCK=block,
        BLOCK_K=tile.depth,
        RUN=_RUN,
        PRECISION=precision,
        num_warps=tile.num_warps if block == tile.rows else 4,
        num_stages=tile.num_stages,
    )
    _launch.combine(written, out, accumulate=False)


@triton.jit
def _store_pair(out: tl.tensor, codes: tl.tuple, UNITS: tl.constexpr, value: tl.tensor, mass: tl.tensor) -> None:
    out_b, out_k = unpack_strides(codes, UNITS)
    tl.store(out + tl.program_id(0) * out_b, value)
    tl.store(out + tl.program_id(0) * out_b + out_k, mass)


@triton.jit
def _end_run(total: tl.tensor, run: tl.tensor, position: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Empties `run` into `total` every RUN terms. In one long run, small terms would vanish beside large ones."""
    if position % RUN == 0:
        total, run = total + run, tl.full(run.shape, 0.0, tl.float32)
    return total, run


@triton.jit
def gram_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    x: tl.tensor,
    x_codes: tl.tuple,
    X_UNITS: tl.constexpr,
    g_sizes: tl.tuple,
    x_sizes: tl.tuple,
    T: tl.tensor,
    out: tl.tensor,
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program for each unordered pair of token blocks: both Gram matrices are symmetric."""
    g_strides, x_strides = unpack_strides(g_codes, G_UNITS), unpack_strides(x_codes, X_UNITS)
    blocks = (T - 1) // BLOCK_T + 1
    pairs = blocks * (blocks + 1) // 2
    pair, matrix = tl.program_id(0) % pairs, tl.program_id(0) // pairs
    b, group = matrix // FORM.GROUPS, matrix % FORM.GROUPS
    # Each block meets itself, then the next one around a ring, and so on until every pair has met.
    first, distance = pair % blocks, pair // blocks
    t = first * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    s = (first + distance) % blocks * BLOCK_T + tl.arange(0, BLOCK_T)[None, :]
    k, zeros = tl.arange(0, BLOCK_K), tl.full((BLOCK_T, BLOCK_T), 0.0, tl.float32)

    gram_g, run = zeros, zeros
    for start in range(0, FORM.P, BLOCK_K):
        left = load_g(g, g_strides, g_sizes, b, group, t, start + k[None, :], t < T, FORM)
        right = load_g(g, g_strides, g_sizes, b, group, s, start + k[:, None], s < T, FORM)
        gram_g, run = _end_run(gram_g, dot(left, right, run, PRECISION), start + BLOCK_K, RUN)
    gram_g += run
    gram_x, run = zeros, zeros
    for start in range(0, FORM.D, BLOCK_K):
        left = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, start + k[None, :], t < T, FORM)
        right = load_x(x, x_strides, g_sizes, x_sizes, b, group, s, start + k[:, None], s < T, FORM)
        gram_x, run = _end_run(gram_x, dot(left, right, run, PRECISION), start + BLOCK_K, RUN)
    gram_x += run

    terms = gram_g * gram_x
    copies = tl.where(distance == 0, 1.0, 2.0).to(tl.float64)
    mass = copies * tl.sum(tl.abs(terms)).to(tl.float64)
    if distance == 0:
        trace_g, trace_x = tl.sum(tl.where(t == s, gram_g, 0.0)), tl.sum(tl.where(t == s, gram_x, 0.0))
        # Masked tokens have lost nothing to underflow, and must not look as if they had.
        any_g, any_x = trace_g != 0, trace_x != 0
        if not any_g:
            for start in range(0, FORM.P, BLOCK_K):
                values = load_g(g, g_strides, g_sizes, b, group, t, start + k[None, :], t < T, FORM)
                any_g |= tl.max(tl.abs(widen(values))) != 0
        if not any_x:
            for start in range(0, FORM.D, BLOCK_K):
                values = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, start + k[None, :], t < T, FORM)
                any_x |= tl.max(tl.abs(widen(values))) != 0
        if any_g & any_x:
            mass += (trace_g.to(tl.float64) + trace_x.to(tl.float64) + 1) * T * _UNDERFLOW
    _store_pair(out, out_codes, OUT_UNITS, copies * tl.sum(terms).to(tl.float64), mass)


@triton.jit(do_not_specialize=["T", "S"])
def cross_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    x: tl.tensor,
    x_codes: tl.tuple,
    X_UNITS: tl.constexpr,
    ids: tl.tensor,
    ids_codes: tl.tuple,
    IDS_UNITS: tl.constexpr,
    rows: tl.tensor,
    rows_codes: tl.tuple,
    ROWS_UNITS: tl.constexpr,
    out: tl.tensor,
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    T: tl.tensor,
    S: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A tile of `<x[t], rows[s]>`, times `g[t, ids[s]]`."""
    g_b, g_t, g_p = unpack_strides(g_codes, G_UNITS)
    x_b, x_t, x_d = unpack_strides(x_codes, X_UNITS)
    ids_b, ids_s = unpack_strides(ids_codes, IDS_UNITS)
    rows_b, rows_s, rows_d = unpack_strides(rows_codes, ROWS_UNITS)
    tiles_t, tiles_s = (T - 1) // BLOCK + 1, (S - 1) // BLOCK + 1
    b, tile = tl.program_id(0) // (tiles_t * tiles_s), tl.program_id(0) % (tiles_t * tiles_s)
    t = tile // tiles_s * BLOCK + tl.arange(0, BLOCK)[:, None]
    s = tile % tiles_s * BLOCK + tl.arange(0, BLOCK)[None, :]

    x += b * x_b + t * x_t
    rows += b * rows_b + s * rows_s
    terms, run = tl.full((BLOCK, BLOCK), 0.0, tl.float32), tl.full((BLOCK, BLOCK), 0.0, tl.float32)
    for start in range(0, D, BLOCK_K):
        d = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + d[None, :] * x_d, (t < T) & (d[None, :] < D), other=0.0)
        right = tl.load(rows + d[:, None] * rows_d, (s < S) & (d[:, None] < D), other=0.0)
        terms, run = _end_run(terms, dot(widen(left), widen(right), run, PRECISION), start + BLOCK_K, RUN)
    terms += run
    p = tl.load(ids + b * ids_b + s * ids_s, s < S, other=0)
    terms *= widen(tl.load(g + b * g_b + t * g_t + p * g_p, (t < T) & (s < S), other=0.0))
    _store_pair(out, out_codes, OUT_UNITS, tl.sum(terms).to(tl.float64), tl.sum(tl.abs(terms)).to(tl.float64))
