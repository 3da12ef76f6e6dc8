"""The Triton kernel for the per-sample gradients of a normalisation layer's weight and bias."""

import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _channels, _launch
from psg_kernels._device_functions import STREAM_STAGES, unpack_strides, widen, write
from psg_kernels._launch import launch, operand


def affine_grads(g: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, dweight: Tensor, dbias: Tensor) -> None:
    """Overwrites dweight [B, C] with the sum of `g * (x - mean) * rstd` over N and S, and dbias with that of `g`.

    g and x are [B, N, C, S]. mean and rstd are [B, N, G], for G groups of consecutive channels; None means zero.
    """
    if g.numel() == 0:
        dweight.zero_()
        dbias.zero_()
        return
    B, N, C, S = g.shape
    swap, parts, programs, options = _channels.plan(_launch.architecture(g.device), N, C, S, g.stride()[1:])
    if swap:
        g, x = g.transpose(1, 3), x.transpose(1, 3)
    weight_sums, bias_sums = _launch.destination(dweight, parts), _launch.destination(dbias, parts)
    launch(
        affine_grads_kernel,
        B * programs,
        *operand(g),
        *operand(x),
        *operand(rstd if mean is None else mean),
        *operand(rstd),
        *operand(weight_sums),
        *operand(bias_sums),
        GROUP_SIZE=C // rstd.shape[2],
        CENTRED=mean is not None,
        INNER_IS_N=swap,
        **options,
    )
    _launch.combine(weight_sums, dweight, accumulate=False)
    _launch.combine(bias_sums, dbias, accumulate=False)


@triton.jit(do_not_specialize=["outer", "inner", "parts", "steps"])
def affine_grads_kernel(
    g: tl.tensor,
    g_codes: tl.tuple,
    G_UNITS: tl.constexpr,
    x: tl.tensor,
    x_codes: tl.tuple,
    X_UNITS: tl.constexpr,
    mean: tl.tensor,
    mean_codes: tl.tuple,
    MEAN_UNITS: tl.constexpr,
    rstd: tl.tensor,
    rstd_codes: tl.tuple,
    RSTD_UNITS: tl.constexpr,
    dweight: tl.tensor,
    dweight_codes: tl.tuple,
    DWEIGHT_UNITS: tl.constexpr,
    dbias: tl.tensor,
    dbias_codes: tl.tuple,
    DBIAS_UNITS: tl.constexpr,
    outer: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    steps: tl.tensor,
    C: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CENTRED: tl.constexpr,
    INNER_IS_N: tl.constexpr,
    INNER_UNIT: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_I: tl.constexpr,
) -> None:
    g_b, g_o, g_c, g_i = unpack_strides(g_codes, G_UNITS)
    x_b, x_o, x_c, x_i = unpack_strides(x_codes, X_UNITS)
    mean_b, mean_n, mean_group = unpack_strides(mean_codes, MEAN_UNITS)
    rstd_b, rstd_n, rstd_group = unpack_strides(rstd_codes, RSTD_UNITS)
    dweight_b, dweight_c = unpack_strides(dweight_codes, DWEIGHT_UNITS)
    dbias_b, dbias_c = unpack_strides(dbias_codes, DBIAS_UNITS)
    tiles = (C + BLOCK_C - 1) // BLOCK_C
    part = tl.program_id(0) // tiles
    c = tl.program_id(0) % tiles * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    inner = inner // INNER_UNIT * INNER_UNIT
    steps_per_row = (inner - 1) // BLOCK_I + 1

    b = part // parts
    g += b * g_b + c * g_c
    x += b * x_b + c * x_c
    mean += b * mean_b
    rstd += b * rstd_b
    # The statistics are loaded as a row, a column or a single value, whichever they vary along.
    if GROUP_SIZE < C:
        group = tl.minimum(c, C - 1) // GROUP_SIZE
        mean += group * mean_group
        rstd += group * rstd_group
    weight_total = tl.full((BLOCK_C, BLOCK_I), 0.0, tl.float32)
    bias_total = tl.full((BLOCK_C, BLOCK_I), 0.0, tl.float32)
    for offset in tl.range(steps, num_stages=STREAM_STAGES):
        step = part % parts * steps + offset
        o, i = step // steps_per_row, step % steps_per_row * BLOCK_I + tl.arange(0, BLOCK_I)[None, :]
        mask = (c < C) & (i < tl.where(o < outer, inner, 0))
        g_tile = widen(tl.load(g + o * g_o + i * g_i, mask, other=0.0))
        x_tile = widen(tl.load(x + o * x_o + i * x_i, mask, other=0.0))
        n = tl.minimum(i, inner - 1) if INNER_IS_N else tl.minimum(o, outer - 1)
        if CENTRED:
            x_tile -= widen(tl.load(mean + n * mean_n))
        # Outside the mask the normalised value is arbitrary, and may be infinite.
        weight_total += tl.where(mask, g_tile * (x_tile * widen(tl.load(rstd + n * rstd_n))), 0.0)
        bias_total += g_tile
    write(dweight + part * dweight_b + c * dweight_c, tl.sum(weight_total, 1, keep_dims=True), c < C, False)
    write(dbias + part * dbias_b + c * dbias_c, tl.sum(bias_total, 1, keep_dims=True), c < C, False)
