"""From a term of a view's gradient to a term of the gradient of the tensor that it views."""

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from psg.factors._block import Block, within
from psg.factors._outer import Outer

_Ints = tuple[int, ...]


class _Layout(NamedTuple):
    shape: _Ints
    strides: _Ints
    offset: int


def placed(term: Any, view: Tensor, base: Tensor) -> Any:
    """`term` stands for [B, *view.shape], and the result for [B, *base.shape]. None if only a dense one would do."""
    if (view.dtype, view.is_conj(), view.is_neg()) != (base.dtype, base.is_conj(), base.is_neg()):
        return None  # the same memory, but other values
    term, start = (term.term, term.start) if isinstance(term, Block) else (term, 0)
    if 0 in term.shape[1:]:
        return within(term, 0, base.shape)
    place = _place(_row_major(tuple(term.shape[1:]), start), _layout_of(view), _layout_of(base))
    if place is None:
        return None
    start, order = place
    if isinstance(term, Outer):
        # A single row and a single column lie alike, so there the base's shape decides.
        if order or (1 in base.shape and term.shape[:0:-1] == base.shape):
            term = Outer(*term._tensors[::-1])
    elif order:
        if not isinstance(term, Tensor):
            return None
        term = term.to_dense().permute(0, *(axis + 1 for axis in order))
    return within(term, start, base.shape)


def _layout_of(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


@functools.lru_cache(maxsize=4096)
def _row_major(shape: _Ints, offset: int = 0) -> _Layout:
    return _Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)


@functools.lru_cache(maxsize=4096)
def _place(part: _Layout, view: _Layout, base: _Layout) -> tuple[int, _Ints] | None:
    """The start of the range that `part` of the row-major view fills in the row-major base, if it fills one.

    With it comes the order in which its axes lie there, or () if that is their own.
    """
    in_memory = _translated(part, _row_major(view.shape), view)
    in_base = in_memory and _translated(in_memory, base, _row_major(base.shape))
    if in_base is None:
        return None
    shape, strides, start = in_base
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    long = [axis for axis in order if shape[axis] > 1]
    if tuple(strides[axis] for axis in long) != _row_major(tuple(shape[axis] for axis in long)).strides:
        return None
    return start, () if long == sorted(long) else tuple(order)


def _translated(part: _Layout, source: _Layout, target: _Layout) -> _Layout | None:
    """`source` and `target` give two addresses to each entry of one shape. Takes `part` from the first to the second.

    None unless each axis of `part` runs along one axis of theirs, and stays inside it.
    """
    if (axes := _merged_axes(source, target)) is None:
        return None
    rest, offset, room = part.offset - source.offset, target.offset, []
    for size, step, new_step in axes:
        index, rest = divmod(rest, step)
        offset += index * new_step
        room.append(size - 1 - index if index >= 0 else -1)
    strides = [0] * len(part.shape)
    for position, (length, stride) in enumerate(zip(part.shape, part.strides, strict=True)):
        if length > 1:
            axis = next((axis for axis, (_, step, _) in enumerate(axes) if step <= stride), None)
            if axis is None or stride % axes[axis][1]:
                return None
            steps = stride // axes[axis][1]
            room[axis] -= (length - 1) * steps
            strides[position] = steps * axes[axis][2]
    return None if rest or min(room, default=0) < 0 else _Layout(part.shape, tuple(strides), offset)


def _merged_axes(source: _Layout, target: _Layout) -> list[tuple[int, int, int]] | None:
    """The size and the two strides of as few axes as describe both, outermost first. None if `source` may overlap."""
    axes: list[tuple[int, int, int]] = []
    reach = 0
    for step, size, new_step in sorted(zip(source.strides, source.shape, target.strides, strict=True)):
        if size == 1:
            continue
        if step <= reach:
            return None
        reach += (size - 1) * step
        if axes and (step, new_step) == (axes[0][0] * axes[0][1], axes[0][0] * axes[0][2]):
            axes[0] = (axes[0][0] * size, *axes[0][1:])
        else:
            axes.insert(0, (size, step, new_step))
    return axes
