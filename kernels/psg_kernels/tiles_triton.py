"""The Triton kernel that builds tiles of each sample's gradient in registers, uses them and drops them.

One compiled kernel both measures and adds, so the tile that is scaled is bit for bit the one that was measured.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch
from psg_kernels._device_functions import dot, unpack_strides, weigh, widen, write
from psg_kernels._launch import cdiv, launch, operand
from psg_kernels._product_triton import cells, describe, full_precision, load_g, load_x, place, plan_tiles
from psg_kernels.product import Window

_ABSENT = (None, None, None)


def reduce(
    g: Tensor,
    x: Tensor,
    ids: Tensor | None,
    rows: Tensor | None,
    addend: Tensor | None,
    weights: Tensor,
    squares: Tensor | None,
    total: Tensor | None,
    *,
    window: Window,
    few: bool,
) -> None:
    """For each b with a weight other than zero: `squares[b] = |gradient|^2` and `total += weights[b] * gradient`.

    See tiles.py. The kernel skips the other samples by itself, so nothing waits for the device.
    """
    arguments, form, tokens, arch, kind = describe(g, x, window)
    tile = _launch.SUM_TILES[arch][kind]
    if (rows is not None or addend is not None) and arch != "interpreter":
        tile = tile._replace(rows=64, columns=64)  # a third tile is in registers
    tiles, options = plan_tiles(form, arch, tile)
    parts, block_t = 1 if few else _launch.sample_parts(arch, tiles), 16 if tokens <= 16 else tile.depth
    # An output that is not wanted keeps its type, so that there is one kernel.
    tile_squares = weights.new_empty(0) if squares is None else weights.new_zeros(len(g), tiles)
    if total is None:
        written = g.new_empty(0, dtype=torch.float32)
    else:
        written = total[None] if parts == 1 else total.new_zeros(parts, *total.shape)
    launch(
        tiles_kernel,
        parts * tiles,
        *arguments,
        *(_ABSENT if rows is None else operand(rows)),
        None if ids is None else ids.contiguous(),
        0 if ids is None else ids.shape[1],
        *(_ABSENT if addend is None else operand(addend)),
        weights.contiguous(),
        tile_squares,
        written,
        len(g),
        parts,
        _launch.loop_bound(cdiv(tokens, block_t)),
        int(squares is not None),
        int(total is not None),
        TILES=tiles,
        BLOCK_T=block_t,
        PRECISION="ieee" if kind == "half" else full_precision(arch, kind),
        **options,
    )
    if squares is not None:
        torch.where(weights != 0, tile_squares.sum(1), squares, out=squares)
    if total is not None and parts > 1:
        _launch.combine(written, total[None], accumulate=True)


@triton.jit
def _first_place(ids: tl.tensor, S: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each of `wanted` first occurs among S ascending ids, and whether it does."""
    low, size = wanted * 0, S
    while size > 1:
        half = size // 2
        low += tl.where(tl.load(ids + low + half - 1) < wanted, half, 0)
        size -= half
    return low, tl.load(ids + low) == wanted


@triton.jit
def _sum_of_squares(tile: tl.tensor) -> tl.tensor:
    """In float64. The values are brought near 1 first, so that their squares stay within fp32's range."""
    largest = tl.minimum(tl.maximum(tl.max(tl.abs(tile)), 1e-30), 1e30)
    scaled = tile * (1 / largest)
    return tl.sum(scaled * scaled).to(tl.float64) * largest.to(tl.float64) * largest.to(tl.float64)


@triton.jit(do_not_specialize=["S", "B", "parts", "steps", "measures", "adds"])
def tiles_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    x: tl.tensor,
    x_codes: tl.tuple,
    X_UNITS: tl.constexpr,
    g_sizes: tl.tuple,
    x_sizes: tl.tuple,
    T: tl.tensor,
    rows: tl.tensor,
    rows_codes: tl.tuple,
    ROWS_UNITS: tl.constexpr,
    ids: tl.tensor,
    S: tl.tensor,
    addend: tl.tensor,
    addend_codes: tl.tuple,
    ADDEND_UNITS: tl.constexpr,
    weights: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    B: tl.tensor,
    parts: tl.tensor,
    steps: tl.tensor,
    measures: tl.tensor,
    adds: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PRECISION: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    g_strides, x_strides = unpack_strides(g_codes, G_UNITS), unpack_strides(x_codes, X_UNITS)
    part, index, group, p, j = place(FORM, BLOCK_P, BLOCK_D)
    row, column, inside = cells(group, p, j, FORM)

    total = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
    b, found = part.to(tl.int64), 0
    while b < B:
        weight = tl.load(weights + b)
        if weight != 0:
            tile = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
            for step in range(steps):
                t = step * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
                g_tile = load_g(g, g_strides, g_sizes, b, group, t, p[None, :], t < T, FORM)
                x_tile = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, j[None, :], t < T, FORM)
                tile = dot(tl.trans(g_tile), x_tile, tile, PRECISION)
            if rows is not None:
                rows_b, rows_s, rows_d = unpack_strides(rows_codes, ROWS_UNITS)
                s, occurs = _first_place(ids + b * S, S, p[:, None])
                tile += widen(tl.load(rows + b * rows_b + s * rows_s + column * rows_d, inside & occurs, other=0.0))
            if addend is not None:
                addend_b, addend_p, addend_d = unpack_strides(addend_codes, ADDEND_UNITS)
                tile += widen(tl.load(addend + b * addend_b + row * addend_p + column * addend_d, inside, other=0.0))
            if measures != 0:
                # An infinite operand leaves NaN in the cells outside too.
                tl.store(squares + b * TILES + index, _sum_of_squares(tl.where(inside, tile, 0.0)))
            total += weigh(tile, weight)
            found = 1
        b += parts
    if found * adds != 0:
        write(out + (part.to(tl.int64) * (FORM.GROUPS * FORM.P) + row) * FORM.D + column, total, inside, True)
