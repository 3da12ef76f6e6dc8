"""Contiguous ranges of a row-major parameter, and how those that overlap are joined."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

_Value = TypeVar("_Value")


class Span(NamedTuple):
    """The values of a parameter from `start` on, read as a tensor of `shape`."""

    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def of(self, flat: Tensor) -> Tensor:
        """The view [..., *shape] of `flat` [..., all values of the parameter]."""
        return flat[..., self.start : self.stop].view((*flat.shape[:-1], *self.shape))

    def like(self, parameter: Tensor) -> Tensor:
        """The span as a parameter of its own, good for its shape, dtype and device."""
        if self.shape == parameter.shape:
            return parameter
        return torch.empty((), dtype=parameter.dtype, device=parameter.device).expand(self.shape)


def _hull(spans: Sequence[Span]) -> Span:
    """The shortest span that covers all. Rows of one matrix stay a matrix, so that factors can stay unexpanded."""
    start, stop = min(span.start for span in spans), max(span.stop for span in spans)
    if all(len(span.shape) == 2 for span in spans):
        width = spans[0].shape[1]
        if all(span.shape[1] == width and (span.start - start) % width == 0 for span in spans):
            return Span(start, ((stop - start) // width, width))
    return next((span for span in spans if (span.start, span.stop) == (start, stop)), Span(start, (stop - start,)))


class Spans(Generic[_Value]):
    """Spans that are not empty and do not overlap, in order, each with a value."""

    def __init__(self) -> None:
        self.items: list[tuple[Span, _Value]] = []

    def _met_by(self, span: Span) -> slice:
        first = bisect.bisect_right(self.items, span.start, key=lambda item: item[0].stop)
        return slice(first, bisect.bisect_left(self.items, span.stop, first, key=lambda item: item[0].start))

    def covers(self, span: Span) -> bool:
        met = self.items[self._met_by(span)]
        return len(met) == 1 and met[0][0].start <= span.start and span.stop <= met[0][0].stop

    def claim(self, span: Span, make: Callable[[Span, list[tuple[Span, _Value]]], _Value]) -> tuple[Span, _Value]:
        """The item that covers `span`. If there is none, `make(new span, the items that it replaces)` gives a value."""
        met = self.items[places := self._met_by(span)]
        if len(met) == 1 and met[0][0] == span:
            return met[0]
        hull = _hull([*(other for other, _ in met), span])
        if len(met) != 1 or met[0][0] != hull:
            self.items[places] = [(hull, make(hull, met))]
        return self.items[places.start]
