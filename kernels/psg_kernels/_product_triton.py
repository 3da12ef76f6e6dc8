"""How the Triton reductions read a product (see product.py): as two matrices whose rows are tokens.

The second matrix is gathered from x as it is needed, so a convolution is never unfolded.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from psg_kernels import _launch, _staging
from psg_kernels._launch import Layout, Tile, cdiv, fit, layout, operand, template
from psg_kernels._pixels import is_flat, locate, spatial_offset
from psg_kernels._shares import Tiling
from psg_kernels.product import Window, sizes

_MATMUL: Any = torch.backends.cuda.matmul
_CONV: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]


class Form(NamedTuple):
    """What a kernel is compiled for. P and D are the rows and columns of one group's gradient."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    GROUPS: int
    P: int
    D: int
    P_READ: int  # with the zeros of a staged operand
    D_READ: int
    TAPS: int
    TOKEN_UNIT: int  # divides the tokens. A wide load along them needs a mask that is known to be the same across it
    POINTWISE: bool  # a token sees the pixel of x that has its own index
    ONE_IMAGE: bool  # N is 1
    TAPS_VARY_FASTEST: bool  # the order of the columns, which follows x's memory


class Product(NamedTuple):
    """All that follows from the operands' layout."""

    form: Form
    tokens: int
    arch: str
    kind: str  # of its operands, as in `_launch.operand_kind`
    wide: bool  # neighbouring values of both operands are loaded together
    copies: _staging.Copies
    g_strides: tuple[Any, ...]
    x_strides: tuple[Any, ...]
    sizes: tuple[Any, ...]

    def arguments(self, g: Tensor, x: Tensor) -> tuple[Any, ...]:
        """A kernel's first nine."""
        g, x = self.copies.apply(g, x)
        return g, *self.g_strides, x, *self.x_strides, *self.sizes


def describe(g: Tensor, x: Tensor, window: Window, *, stage: bool = True) -> Product:
    """Without `stage`, the operands are read where they are, however slowly."""
    arch = _launch.architecture(g.device)
    kind = _launch.operand_kind(arch, g.dtype, (_CONV if window.kernel else _MATMUL).fp32_precision)
    return _describe(layout(g), layout(x), window, arch, kind, stage)


@functools.lru_cache(maxsize=4096)
def _describe(g_layout: Layout, x_layout: Layout, window: Window, arch: str, kind: str, stage: bool) -> Product:
    g, x, groups = template(g_layout), template(x_layout), window.groups
    (tokens, p, d), taps = sizes(g, x, window), math.prod(window.kernel)
    if max(x.shape[3:], default=0) >= 2**31 or tokens >= 2**31:
        raise ValueError(f"the kernels need fewer than 2**31 tokens a sample, but one has g of {tuple(g.shape[1:])}")
    pointwise = taps * math.prod(window.stride) == 1 and not any(window.padding) and g.shape[3:] == x.shape[3:]
    copies = _staging.copies(g_layout, x_layout, taps, groups, gathers=not pointwise) if stage else _staging.Copies()
    g, x = (_staging.room(t) if copied else t for t, copied in zip((g, x), copies, strict=True))
    wide = (pointwise or x.stride(2) == 1) and not (_staging.is_narrow(g) or _staging.is_narrow(x))
    _, p_read, d_read = sizes(g, x, window)
    if not window.kernel:
        g, x = g.mT[:, None], x.mT[:, None]
    elif pointwise and is_flat(g) and is_flat(x):
        g, x = _flat(g), _flat(x)
    else:
        pointwise = False
    g_sizes, one_image = tuple(g.shape[3:]), g.shape[1] == 1
    g = _flat(g) if is_flat(g) else g
    along_tokens = one_image and (g.stride()[3:] == (1,) or (pointwise and x.stride(3) == 1))
    geometry = ((1,), (1,), (0,), (1,)) if pointwise else window[:4]
    extents = groups, p, d, p_read, d_read, taps, math.gcd(tokens, 8) if along_tokens else 1
    form = Form(*geometry, *extents, pointwise, one_image, taps > 1 and x.stride(2) != 1)
    shapes = g_sizes, tuple(x.shape[3:]), tokens
    return Product(form, tokens, arch, kind, wide, copies, operand(g)[1:], operand(x)[1:], shapes)


def _flat(images: Tensor) -> Tensor:
    return images.view(*images.shape[:3], math.prod(images.shape[3:]))


def full_precision(arch: str, kind: str) -> str:
    """How to multiply fp32 values without loss. Where torch allows TF32, three such products take the place of one."""
    return "tf32x3" if kind != "ieee" and "tf32" in _launch.SUM_TILES[arch] else "ieee"


def plan_tiles(product: Product, tile: Tile, kind: str) -> tuple[Tiling, dict[str, Any]]:
    """How tiles cover the gradient, and the options of a kernel that calls `_shares.place`."""
    form, tokens, arch = product[:3]
    if arch != "interpreter" and not (product.wide and form.POINTWISE and form.D % 2 == 0):
        # Gathers and rows of odd length take many addresses, and a large tile would spill.
        tile = Tile(tile.rows, min(tile.columns, 64), min(tile.depth, 32), _launch.most_warps(arch), tile.num_stages)
    block_p, block_d = fit(form.P, tile.rows, 16), fit(form.D, tile.columns, 16)
    options = {
        "FORM": form,
        "BLOCK_P": block_p,
        "BLOCK_D": block_d,
        "BLOCK_T": 16 if tokens <= 16 else tile.depth,
        "num_warps": tile.num_warps if block_p * block_d > (2048 if product.wide else 1024) else 4,
        "num_stages": tile.num_stages,
    }
    # The largest tile takes most of a multiprocessor's registers, and keeps it busy alone.
    slots = _launch.MULTIPROCESSORS[arch] * (1 if block_p * block_d >= 128 * 128 else 2)
    bands, band_rows = form.GROUPS * cdiv(form.P, block_p), block_p * (form.GROUPS == 1)
    return Tiling(bands, cdiv(form.D, block_d), band_rows, slots, kind), options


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
    return tl.load(g + token_offset + (group * FORM.P + p) * strides[2], is_token & (p < FORM.P_READ), other=0.0)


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
    mask = is_token & (j < FORM.D_READ)
    if FORM.POINTWISE:
        pixel_offset = pixel * strides[3]
    else:
        pixel_offset, tap_offset, inside = locate(pixel, tap, g_sizes, x_sizes, strides, FORM)
        column_offset, mask = column_offset + tap_offset, mask & inside
    return tl.load(x + column_offset + (b * strides[0] + image * strides[1] + pixel_offset), mask, other=0.0)
