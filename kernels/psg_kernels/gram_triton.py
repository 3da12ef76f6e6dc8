"""Triton kernels for squared norms from the inner products of tokens. No T x T matrix is ever in memory."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch, gram
from psg_kernels._device_functions import dot, unpack_strides, widen
from psg_kernels._launch import cdiv, fit, launch, operand
from psg_kernels._product_triton import Product, describe, full_precision, load_g, load_x
from psg_kernels.product import Window

_UNDERFLOW = tl.constexpr(gram.UNDERFLOW[torch.float32])
_RUN = 256
_SCAN = tl.constexpr(512 if _launch.INTERPRETED else 32)


def square_norms(g: Tensor, x: Tensor, out: Tensor, *, window: Window) -> None:
    """`out[b] = (squared norm, mass)` for out [B, 2]: see gram.py."""
    product = describe(g, x, window)
    parts, options = _plan(product)
    written = _launch.destination(out, parts)
    launch(gram_kernel, g.shape[0] * parts, *product.arguments(g, x), *operand(written), **options)
    _launch.combine(written, out, accumulate=False)


@functools.lru_cache(maxsize=1024)
def _plan(product: Product) -> tuple[int, dict[str, Any]]:
    """The programs of one sample, and the kernel's options."""
    form, tokens, arch, kind, wide = product[:5]
    tile, long = _launch.GRAM_TILES[arch][kind], _launch.LONG_GRAM_TILES.get((arch, kind))
    if long and wide and tokens > long.rows:
        tile = long
    if arch != "interpreter" and not (wide and (form.POINTWISE or arch == "sm_90")):
        # Gathers take an address for each element, which four warps have no room for.
        tile = tile._replace(depth=min(tile.depth, 32) if form.POINTWISE else 16, num_warps=_launch.most_warps(arch))
    block_t = fit(tokens, tile.rows, 16)
    blocks = cdiv(tokens, block_t)
    return form.GROUPS * blocks * (blocks + 1) // 2, {
        "FORM": form,
        "BLOCK_T": block_t,
        "BLOCK_K": fit(max(form.P, form.D), tile.depth, 16),
        "RUN": 8 * _RUN if kind == "half" else _RUN,  # a 16-bit dot adds 16 terms at a time
        "PRECISION": "ieee" if kind == "half" else full_precision(arch, kind),
        "num_warps": tile.num_warps if block_t == tile.rows else 4,
        "num_stages": tile.num_stages,
    }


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
def _load(source: tl.tuple, t: tl.tensor, k: tl.tensor, OF_G: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    g, g_strides, x, x_strides, g_sizes, x_sizes, b, group, T = source
    if OF_G:
        values = load_g(g, g_strides, g_sizes, b, group, t, k, t < T, FORM)
    else:
        values = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, k, t < T, FORM)
    return values


@triton.jit
def _inner_products(
    source: tl.tuple,
    t: tl.tensor,
    s: tl.tensor,
    OF_G: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Of g's or x's tokens t with its tokens s. Without s, of t with themselves, which are then loaded once."""
    WIDTH: tl.constexpr = FORM.P if OF_G else FORM.D
    k, total = tl.arange(0, BLOCK_K), tl.full((t.shape[0], t.shape[0]), 0.0, tl.float32)
    run = total
    for start in range(0, WIDTH, BLOCK_K):
        left = _load(source, t, start + k[None, :], OF_G, FORM)
        right = tl.trans(left) if s is None else _load(source, s, start + k[:, None], OF_G, FORM)
        run = dot(left, right, run, PRECISION)
        if WIDTH > RUN:
            total, run = _end_run(total, run, start + BLOCK_K, RUN)
    return total + run if WIDTH > RUN else run


@triton.jit
def _has_values(source: tl.tuple, t: tl.tensor, trace: tl.tensor, OF_G: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Whether any of g's or x's values at tokens t is not zero, given the sum of their squares, which may underflow."""
    found = trace != 0
    if not found:
        for start in range(0, FORM.P if OF_G else FORM.D, _SCAN):
            found |= tl.max(tl.abs(widen(_load(source, t, start + tl.arange(0, _SCAN)[None, :], OF_G, FORM)))) != 0
    return found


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
    source = g, g_strides, x, x_strides, g_sizes, x_sizes, b, group, T // FORM.TOKEN_UNIT * FORM.TOKEN_UNIT

    # The wider operand goes first, since it may need a second accumulator.
    G_FIRST: tl.constexpr = FORM.P > FORM.D
    if distance == 0:
        wider = _inner_products(source, t, None, G_FIRST, FORM, BLOCK_K, RUN, PRECISION)
        narrower = _inner_products(source, t, None, not G_FIRST, FORM, BLOCK_K, RUN, PRECISION)
        terms = wider * narrower
        squares, mass = tl.sum(terms).to(tl.float64), tl.sum(tl.abs(terms)).to(tl.float64)
        trace, other_trace = tl.sum(tl.where(t == s, wider, 0.0)), tl.sum(tl.where(t == s, narrower, 0.0))
        # Masked tokens have lost nothing to underflow, and must not look as if they had.
        if _has_values(source, t, trace, G_FIRST, FORM) & _has_values(source, t, other_trace, not G_FIRST, FORM):
            mass += (trace.to(tl.float64) + other_trace.to(tl.float64) + 1) * T * _UNDERFLOW
    else:
        terms = _inner_products(source, t, s, G_FIRST, FORM, BLOCK_K, RUN, PRECISION)
        terms *= _inner_products(source, t, s, not G_FIRST, FORM, BLOCK_K, RUN, PRECISION)
        squares, mass = 2 * tl.sum(terms).to(tl.float64), 2 * tl.sum(tl.abs(terms)).to(tl.float64)
    _store_pair(out, out_codes, OUT_UNITS, squares, mass)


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
