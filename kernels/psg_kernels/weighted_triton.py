"""The Triton kernel for the weighted sum over samples of products, with the scaling fused in."""

import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch
from psg_kernels._device_functions import dot, unpack_strides, weigh, widen, write
from psg_kernels._launch import cdiv, launch, operand
from psg_kernels._product_triton import cells, describe, full_precision, load_g, load_x, place, plan_tiles
from psg_kernels.product import Window

# A sample with fewer tokens would leave most of a dot's depth empty.
_SHORT = 16


def product_sum(g: Tensor, x: Tensor, weights: Tensor, total: Tensor, *, window: Window, accumulate: bool) -> None:
    """`total (+)= sum over b of weights[b] * gradient[b]`: see weighted.py.

    A scaled operand is never rounded to 16 bits, which would move the sum by more than a clipping bound allows.
    """
    arguments, form, tokens, arch, kind = describe(g, x, window)
    packed = tokens < _SHORT
    precision = full_precision(arch, kind) if packed or kind != "half" else "ieee"
    tile = _launch.SUM_TILES[arch]["ieee" if packed else kind]
    tiles, options = plan_tiles(form, arch, tile)
    parts, block_t = _launch.sample_parts(arch, tiles), 16 if tokens == _SHORT else tile.depth
    steps = cdiv(cdiv(len(g) * tokens, block_t), parts) if packed else cdiv(len(g), parts) * cdiv(tokens, block_t)
    written = _launch.destination(total := total[None], parts)
    launch(
        product_sum_kernel,
        parts * tiles,
        *arguments,
        weights.contiguous(),
        *operand(written),
        len(g),
        _launch.loop_bound(steps),
        PARTS=parts,
        PACKED=packed,
        BLOCK_T=block_t,
        PRECISION=precision,
        ACCUMULATE=accumulate and parts == 1,
        **options,
    )
    _launch.combine(written, total, accumulate)


@triton.jit(do_not_specialize=["B", "steps"])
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
    out_codes: tl.tuple,
    OUT_UNITS: tl.constexpr,
    B: tl.tensor,
    steps: tl.tensor,
    PARTS: tl.constexpr,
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
    out_part, out_p, out_d = unpack_strides(out_codes, OUT_UNITS)
    part, _, group, p, j = place(FORM, BLOCK_P, BLOCK_D)
    lanes = tl.arange(0, BLOCK_T)[:, None]

    total = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
    if PACKED:
        for step in range(steps):
            token = (step * PARTS + part) * BLOCK_T + lanes
            b, t = token // T, token % T
            weight = tl.load(weights + b, b < B, other=0.0)
            g_tile = load_g(g, g_strides, g_sizes, b, group, t, p[None, :], b < B, FORM)
            x_tile = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, j[None, :], b < B, FORM)
            x_tile = tl.where(weight != 0, widen(x_tile), 0.0)
            total = dot(tl.trans(weigh(widen(g_tile), weight)), x_tile, total, PRECISION)
    else:
        # One loop over samples and tokens keeps the loads ahead of the dots from one sample to the next.
        steps_per_sample = (T - 1) // BLOCK_T + 1
        tile = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
        for step in range(steps):
            b, t = step // steps_per_sample * PARTS + part, step % steps_per_sample * BLOCK_T + lanes
            is_token = t < tl.where(b < B, T, 0)
            g_tile = load_g(g, g_strides, g_sizes, b, group, t, p[None, :], is_token, FORM)
            x_tile = load_x(x, x_strides, g_sizes, x_sizes, b, group, t, j[None, :], is_token, FORM)
            tile = dot(tl.trans(g_tile), x_tile, tile, PRECISION)
            if step % steps_per_sample == steps_per_sample - 1:
                total += weigh(tile, tl.load(weights + tl.minimum(b, B - 1)))
                tile = tl.full((BLOCK_P, BLOCK_D), 0.0, tl.float32)
    row, column, inside = cells(group, p, j, FORM)
    write(out + part * out_part + row * out_p + column * out_d, total, inside, ACCUMULATE)
