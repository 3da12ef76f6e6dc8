"""The Triton kernel for the weighted sum over samples of products, with the scaling fused in."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch, _shares
from psg_kernels._device_functions import add_weighted, dot, unpack_strides, weigh, widen
from psg_kernels._launch import cdiv, launch, loop_bound
from psg_kernels._product_triton import Product, cells, describe, full_precision, load_g, load_x, plan_tiles
from psg_kernels._shares import place, write_tile
from psg_kernels.product import Window

# A sample with fewer tokens would leave most of a dot's depth empty.
_SHORT = 16


def product_sum(g: Tensor, x: Tensor, weights: Tensor, total: Tensor, *, window: Window, accumulate: bool) -> None:
    """`total (+)= sum over b of weights[b] * gradient[b]`: see weighted.py.

    A scaled operand is never rounded to 16 bits, which would move the sum by more than a clipping bound allows.
    """
    product = describe(g, x, window)
    tiling, options = _plan(product)
    B, tokens, block_t = g.shape[0], product.tokens, options["BLOCK_T"]
    # What is dealt out among a tile's programs, and the steps of each: single steps, or samples.
    turns, steps = (cdiv(B * tokens, block_t), 1) if options["PACKED"] else (B, cdiv(tokens, block_t))
    shares = _shares.quickest(tiling, turns, steps * block_t)
    partial = _shares.partial_sums(total, shares)
    launch(
        product_sum_kernel,
        shares.programs,
        *product.arguments(g, x),
        weights.contiguous(),
        total,
        partial,
        B,
        *shares[1:],
        loop_bound(turns * steps),
        loop_bound(cdiv(turns, shares.parts) * steps),
        ACCUMULATE=accumulate,
        **options,
    )
    _shares.add_up(partial, total, shares, accumulate)


@functools.lru_cache(maxsize=1024)
def _plan(product: Product) -> tuple[_shares.Tiling, dict[str, Any]]:
    arch, kind, packed = product.arch, product.kind, product.tokens < _SHORT
    tile_kind = "ieee" if packed else kind
    tile = _launch.SUM_TILES[arch][tile_kind]
    tiling, options = plan_tiles(product, tile, tile_kind)
    precision = full_precision(arch, kind) if packed or kind != "half" else "ieee"
    return tiling, options | {"PACKED": packed, "PRECISION": precision} | ({"BLOCK_T": tile.depth} if packed else {})


@triton.jit(do_not_specialize=["B", "whole_bands", "parts", "whole_rows", "whole_steps", "part_steps"])
def product_sum_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    x: tl.tensor,
    x_codes: tl.tuple,
    X_UNITS: tl.constexpr,
    g_sizes: tl.tuple,
    x_sizes: tl.tuple,
    T: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    B: tl.tensor,
    whole_bands: tl.tensor,
    parts: tl.tensor,
    whole_rows: tl.tensor,
    whole_steps: tl.tensor,
    part_steps: tl.tensor,
    PACKED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PRECISION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Each sample has an accumulator that is scaled at its end. If PACKED, samples share a dot and g is scaled."""
    g_strides, x_strides = unpack_strides(g_codes, G_UNITS), unpack_strides(x_codes, X_UNITS)
    part, parts, _index, group, p, j = place(whole_bands, parts, FORM, BLOCK_P, BLOCK_D)
    T, lanes = T // FORM.TOKEN_UNIT * FORM.TOKEN_UNIT, tl.arange(0, BLOCK_T)[:, None]

    total = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
    if PACKED:
        for step in range(whole_steps if parts == 1 else part_steps):
            token = (step * parts + part) * BLOCK_T + lanes
            b, t = token // T, token % T
            weight = tl.load(weights + b, b < B, other=0.0)
            g_tile = load_g(g, g_strides, g_sizes, b, group, t, p[None, :], b < B, FORM)
            x_tile = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, j[None, :], b < B, FORM)
            x_tile = tl.where(weight != 0, widen(x_tile), 0.0)
            total = dot(tl.trans(weigh(widen(g_tile), weight)), x_tile, total, PRECISION)
    else:
        # One loop over samples and tokens keeps the loads ahead of the dots from one sample to the next.
        tile = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
        b, start = part, 0
        for _step in range(whole_steps if parts == 1 else part_steps):
            t, ends_sample = start + lanes, start >= T - BLOCK_T
            is_token = t < tl.where(b < B, T, 0)
            g_tile = load_g(g, g_strides, g_sizes, b, group, t, p[None, :], is_token, FORM)
            x_tile = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, j[None, :], is_token, FORM)
            tile = dot(tl.trans(g_tile), x_tile, tile, PRECISION)
            if ends_sample:
                total = add_weighted(total, tile, tl.load(weights + tl.minimum(b, B - 1)))
                tile = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
            b, start = tl.where(ends_sample, b + parts, b), tl.where(ends_sample, 0, start + BLOCK_T)
    write_tile(out, partial, (part, parts, whole_rows), cells(group, p, j, FORM), total, FORM, ACCUMULATE)
