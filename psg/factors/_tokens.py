"""Like factors of single samples, copied into one factor for a pass. What a sample leaves free is zero."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psg.factors._base import Factor
from psg.factors._outer import Outer
from psg.factors._patches import Patches
from psg.factors._rows import Rows


class Tokens(NamedTuple):
    """A factor's two tensors [1, N, ...]. Factors of one kind and shape add up when these are joined along N."""

    kind: Hashable
    first: Tensor
    second: Tensor


def tokens_of(term: Any) -> Tokens | None:
    """None for a term that has no smaller form than the dense one."""
    if isinstance(term, Outer):
        g, x = term._operands
        return Tokens((Outer, g.dtype), g, x)
    if isinstance(term, Rows):
        return Tokens((Rows, term._padding_idx, term._ids.dtype, term._grad.dtype), term._ids, term._grad)
    if not isinstance(term, Patches):
        return None
    (g, x), window, read = term._operands, term._window, []
    # Positions that are added to g see pixels too. One that no other position reads must not spoil them with a NaN.
    for positions, kernel, stride, padding, dilation in zip(*window.geometry(g), strict=True):
        read.append((positions - 1) * stride + (kernel - 1) * dilation + 1 - padding)
        if read[-1] < 1 or (dilation > 1 and (stride > 1 or positions < dilation)):
            return Tokens((window, g.dtype, g.shape[3:], x.shape[3:]), g, x)
    if any(length > end for length, end in zip(x.shape[3:], read, strict=True)):
        x = x[_corner((*x.shape[:3], *read))]
    return Tokens((window, g.dtype), g, x)


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(length) for length in shape)


class Pile:
    """It copies what it is given, since the next sample may reuse that memory."""

    def __init__(self, term: Factor, tokens: Tokens, size: int) -> None:
        self._buffers = [tensor.new_zeros((size, 0, *tensor.shape[2:])) for tensor in tokens[1:]]
        self._used = [0] * size  # along N
        self._window = term._window if isinstance(term, Patches) else None
        self._table = (term.shape[1], term._padding_idx) if isinstance(term, Rows) else None
        self.nbytes = 0

    def add(self, position: int, tokens: Tokens, limit: int) -> bool:
        """Declines if it would have to grow to `limit` bytes."""
        start, (_, first, second) = self._used[position], tokens
        stop, (one, other) = start + first.shape[1], self._buffers
        if stop > one.shape[1] or (self._window and not self._has_room(tokens)):
            if not self._grow(stop, tokens, limit):
                return False
            one, other = self._buffers
        if self._window:
            for buffer, new in ((one, first), (other, second)):
                buffer[position : position + 1, start:][_corner(new.shape)] = new
        else:
            one[position, start:stop], other[position, start:stop] = first, second
        self._used[position] = stop
        return True

    def _has_room(self, tokens: Tokens) -> bool:
        pairs = zip(tokens[1:], self._buffers, strict=True)
        return all(n <= room for new, old in pairs for n, room in zip(new.shape[3:], old.shape[3:], strict=True))

    def _grow(self, stop: int, tokens: Tokens, limit: int) -> bool:
        size, length = self._buffers[0].shape[:2]
        if stop > length:
            length = max(stop, length + length // 4)  # so that many short terms are not copied many times
        pairs = list(zip(tokens[1:], self._buffers, strict=True))
        shapes = [(size, length, *map(max, new.shape[2:], old.shape[2:])) for new, old in pairs]
        nbytes = sum(math.prod(shape) * old.itemsize for shape, old in zip(shapes, self._buffers, strict=True))
        if nbytes >= limit:
            return False
        for place, (shape, (_, old)) in enumerate(zip(shapes, pairs, strict=True)):
            self._buffers[place] = grown = torch.zeros(shape, dtype=old.dtype, device=old.device)
            if self.nbytes:
                grown[_corner(old.shape)] = old
        self.nbytes = nbytes
        return True

    def samples(self) -> slice:
        """From the first sample that has tokens to the last."""
        having = [position for position, count in enumerate(self._used) if count]
        return slice(having[0], having[-1] + 1)

    def factor(self) -> Factor:
        first, second = (buffer[:, : max(self._used)] for buffer in self._buffers)
        if self._window:
            return Patches(first, second, self._window.kernel, **self._window.options())
        return Rows(first, second, *self._table) if self._table else Outer(first, second)
