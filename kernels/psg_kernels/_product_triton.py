"""How the Triton reductions read a product (see product.py): as two matrices whose rows are tokens.

The second matrix is gathered from x as it is needed, so a convolution is never unfolded.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch
from psg_kernels._launch import Tile, cdiv, fit, operand
from psg_kernels._pixels import is_flat, locate, spatial_offset
from psg_kernels.product import Window, sizes


class Form(NamedTuple):
    """What a kernel is compiled for. P and D are the rows and columns of one group's gradient."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    GROUPS: int
    P: int
    D: int
    TAPS: int
    POINTWISE: bool  # a token sees the pixel of x that has its own index
    ONE_IMAGE: bool  # N is 1
    TAPS_VARY_FASTEST: bool  # the order of the columns, which follows x's memory


class Product(NamedTuple):
    arguments: tuple[Any, ...]  # a kernel's first nine
    form: Form
    tokens: int
    arch: str
    kind: str  # of its operands, as in `_launch.operand_kind`


def describe(g: Tensor, x: Tensor, window: Window) -> Product:
    if max(x.shape[3:], default=0) >= 2**31 or g.shape[1] * math.prod(g.shape[3:]) >= 2**31:
        raise ValueError(f"the kernels need fewer than 2**31 tokens a sample, but g is {tuple(g.shape)}")
    (tokens, p, d), arch, groups = sizes(g, x, window), _launch.architecture(g.device), window.groups
    setting: Any = torch.backends.cudnn.conv if window.kernel else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    taps = math.prod(window.kernel)
    pointwise = taps * math.prod(window.stride) == 1 and not any(window.padding) and g.shape[3:] == x.shape[3:]
    if not window.kernel:
        g, x = g.mT[:, None], x.mT[:, None]
    elif pointwise and is_flat(g) and is_flat(x):
        g, x = g.flatten(3), x.flatten(3)
    else:
        pointwise = False
    geometry = ((1,), (1,), (0,), (1,)) if pointwise else window[:4]
    form = Form(*geometry, groups, p, d, taps, pointwise, g.shape[1] == 1, taps > 1 and x.stride(2) != 1)
    g_sizes = tuple(g.shape[3:])
    g = g.flatten(3) if is_flat(g) else g
    arguments = (*operand(g), *operand(x), g_sizes, tuple(x.shape[3:]), tokens)
    return Product(arguments, form, tokens, arch, _launch.operand_kind(arch, g.dtype, setting.fp32_precision))


def full_precision(arch: str, kind: str) -> str:
    """How to multiply fp32 values without loss. Where torch allows TF32, three such products take the place of one."""
    return "tf32x3" if kind != "ieee" and "tf32" in _launch.SUM_TILES[arch] else "ieee"


def plan_tiles(form: Form, arch: str, tile: Tile) -> tuple[int, dict[str, Any]]:
    """How many tiles cover the gradient, and the options of a kernel that calls `place`."""
    if arch != "interpreter" and not (form.POINTWISE and form.P % 2 == form.D % 2 == 0):
        # Gathers and rows of odd length take an address for each element, and a wide tile would spill.
        tile = tile._replace(columns=min(tile.columns, 64))
    block_p, block_d = fit(form.P, tile.rows, 16), fit(form.D, tile.columns, 16)
    options = {
        "FORM": form,
        "BLOCK_P": block_p,
        "BLOCK_D": block_d,
        "num_warps": tile.num_warps if block_p * block_d > 1024 else 4,
        "num_stages": tile.num_stages,
    }
    return form.GROUPS * cdiv(form.P, block_p) * cdiv(form.D, block_d), options


@triton.jit
def place(FORM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's share of the samples, its tile's index, and the tile's group, rows and columns."""
    tiles_p, tiles_d = (FORM.P + BLOCK_P - 1) // BLOCK_P, (FORM.D + BLOCK_D - 1) // BLOCK_D
    tiles = FORM.GROUPS * tiles_p * tiles_d
    part, index = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    group, tile = index // (tiles_p * tiles_d), index % (tiles_p * tiles_d)
    # Neighbouring programs cover the narrower operand, which then stays in L2 while the wider one is read once.
    if FORM.P > FORM.D:
        tile_p, tile_d = tile // tiles_d, tile % tiles_d
    else:
        tile_p, tile_d = tile % tiles_p, tile // tiles_p
    p, j = tile_p * BLOCK_P + tl.arange(0, BLOCK_P), tile_d * BLOCK_D + tl.arange(0, BLOCK_D)
    return part, index, group, p, j


@triton.jit
def _channel_and_tap(j: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if FORM.TAPS == 1:
        channel, tap = j, j * 0
    elif FORM.TAPS_VARY_FASTEST:
        channel, tap = j // FORM.TAPS, j % FORM.TAPS
    else:
        channel, tap = j % (FORM.D // FORM.TAPS), j // (FORM.D // FORM.TAPS)
    return channel, tap


@triton.jit
def cells(group: tl.tensor, p: tl.tensor, j: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows [P, 1] and columns [1, D] in the gradient, and which of its cells lie inside."""
    channel, tap = _channel_and_tap(j, FORM)
    inside = (p[:, None] < FORM.P) & (j[None, :] < FORM.D)
    return (group * FORM.P + p[:, None]).to(tl.int64), (channel * FORM.TAPS + tap)[None, :], inside


@triton.jit
def _image_and_pixel(t: tl.tensor, g_sizes: tl.tuple, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    image, pixel = tl.full((), 0, tl.int32), t
    if not FORM.ONE_IMAGE:
        pixels = tl.full((), 1, tl.int32)
        for axis in tl.static_range(len(g_sizes)):
            pixels = pixels * g_sizes[axis]
        image, pixel = t // pixels, t % pixels
    return image, pixel


@triton.jit
def load_g(
    g: tl.tensor,
    strides: tl.tuple,
    g_sizes: tl.tuple,
    b: tl.tensor,
    group: tl.tensor,
    t: tl.tensor,
    p: tl.tensor,
    is_token: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Sample b's output gradients at tokens t and rows p, which broadcast to the tile. The rest is zero."""
    image, pixel = _image_and_pixel(t, g_sizes, FORM)
    token_offset = b * strides[0] + image * strides[1] + spatial_offset(pixel, g_sizes, strides)
    return tl.load(g + token_offset + (group * FORM.P + p) * strides[2], is_token & (p < FORM.P), other=0.0)


@triton.jit
def load_x(
    x: tl.tensor,
    strides: tl.tuple,
    g_sizes: tl.tuple,
    x_sizes: tl.tuple,
    b: tl.tensor,
    group: tl.tensor,
    t: tl.tensor,
    j: tl.tensor,
    is_token: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Sample b's inputs at tokens t and columns j, which broadcast to the tile. The rest is zero."""
    image, pixel = _image_and_pixel(t, g_sizes, FORM)
    channel, tap = _channel_and_tap(j, FORM)
    column_offset = (group * (FORM.D // FORM.TAPS) + channel) * strides[2]
    mask = is_token & (j < FORM.D)
    if FORM.POINTWISE:
        pixel_offset = pixel * strides[3]
    else:
        pixel_offset, tap_offset, inside = locate(pixel, tap, g_sizes, x_sizes, strides, FORM)
        column_offset, mask = column_offset + tap_offset, mask & inside
    return tl.load(x + column_offset + (b * strides[0] + image * strides[1] + pixel_offset), mask, other=0.0)
