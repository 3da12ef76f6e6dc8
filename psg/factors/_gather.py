"""Joins the terms that a loop finds for single samples into terms for the whole pass."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psg import _memory
from psg.factors._backend import Backend
from psg.factors._base import write
from psg.factors._block import located, within
from psg.factors._gradient import is_empty, stamp, tensors_of, unchanged
from psg.factors._spans import Span, Spans
from psg.factors._tokens import Pile, Tokens, tokens_of
from psg.transforms import torch_internals
from psg_kernels._blocks import wide

_ONE = slice(0, 1)
_SMALL = 2048  # values. The cost model would store the gradients of such a parameter whatever their factors.


class _Dense(NamedTuple):
    values: Tensor
    rows: tuple[Tensor, ...]  # a view for each sample


class Gather:
    """One parameter's terms [1, ...] for the samples of a pass, any number for each and in any order.

    Factors stay unexpanded while, padded to the sample with the most tokens, they take less memory than dense
    gradients. Those are added up in fp32 or wider. No arithmetic joins two samples, so a NaN stays with its own.
    """

    def __init__(self, parameter: Tensor, size: int, backend: Backend) -> None:
        self._parameter, self._size, self._backend = parameter, size, backend
        self._whole, self._dtype = Span(0, tuple(parameter.shape)), wide(parameter.dtype)
        self._untouched: list[tuple[Any, int]] = []  # in a pass of one sample, with their stamps
        self._piles: dict[tuple[Span, Hashable], Pile] = {}
        self._piled_bytes = 0
        self._dense: Spans[_Dense] = Spans()
        self._rows: tuple[Tensor, ...] = ()  # once the whole parameter is dense

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        untouched = sum(t.numel() * t.itemsize for term, _ in self._untouched for t in tensors_of(term))
        return untouched + self._piled_bytes + sum(dense.values.nbytes for _, dense in self._dense.items)

    def add(self, position: int, term: Any) -> None:
        if self._size == 1:
            self._untouched.append((term, stamp(term)))
        elif torch.is_grad_enabled() or torch_internals.any_autocast_enabled():
            with torch.no_grad(), torch_internals.autocast_disabled():
                self._add(position, term)
        else:
            self._add(position, term)  # as in a backward pass, and spared the cost of the contexts

    def _add(self, position: int, term: Any) -> None:
        if self._rows:
            write(term, _ONE, self._rows[position], True, self._backend)
            return
        if is_empty(term):
            return
        term, span = located(term)
        if self._whole.stop <= _SMALL:
            self._dense.claim(self._whole, self._joined)
        elif not (self._dense.items and self._dense.covers(span)):
            tokens = tokens_of(term)
            if tokens is not None and self._pile_up(position, term, span, tokens):
                return
        hull, dense = self._dense.claim(span, self._joined)
        write(within(term, span.start - hull.start, hull.shape), _ONE, dense.rows[position], True, self._backend)

    def _pile_up(self, position: int, term: Any, span: Span, tokens: Tokens) -> bool:
        if (pile := self._piles.get(key := (span, tokens.kind))) is None:
            pile = Pile(term, tokens, self._size)
        others, per_value = self._piled_bytes - pile.nbytes, self._size * self._dtype.itemsize
        # Many kinds of factors, or ranges that overlap, could together outweigh the whole dense parameter.
        limit = min(math.prod(span.shape) * per_value, self._whole.stop * per_value - others)
        if not pile.add(position, tokens, limit):
            return False
        self._piles[key], self._piled_bytes = pile, others + pile.nbytes
        return True

    def _joined(self, hull: Span, replaced: list[tuple[Span, _Dense]]) -> _Dense:
        """Dense gradients for `hull`. They take in all that was held for it, which frees that memory."""
        values = _memory.allocate((self._size, *hull.shape), self._parameter, self._dtype).zero_()
        held: list[tuple[Span, Any, slice]] = [(span, old.values, slice(0, self._size)) for span, old in replaced]
        for key in [key for key in self._piles if hull.start <= key[0].start and key[0].stop <= hull.stop]:
            pile = self._piles.pop(key)
            self._piled_bytes -= pile.nbytes
            held.append((key[0], pile.factor(), pile.samples()))
        for span, term, samples in held:
            write(within(term, span.start - hull.start, hull.shape), samples, values[samples], True, self._backend)
        dense = _Dense(values, values.split(1))
        if hull == self._whole:
            self._rows = dense.rows
        return dense

    def terms(self) -> list[Any]:
        """Terms [size, ...] with the same sum for each sample. Nothing may be added afterwards."""
        shape = self._whole.shape
        if self._size == 1:
            return [unchanged(f"a parameter of shape {list(shape)}", *pair) for pair in self._untouched]
        found = [(span, pile.factor()) for (span, _), pile in self._piles.items()]
        dense = [(span, dense.values) for span, dense in self._dense.items]
        return [within(term, span.start, shape) for span, term in (*found, *dense)]
