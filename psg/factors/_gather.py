"""Joins the terms that a loop finds for single samples into terms for the whole pass."""

from typing import Any

from torch import Tensor

from psg.factors._backend import Backend
from psg.factors._base import write


class Gather:
    def __init__(self, parameter: Tensor, size: int, backend: Backend) -> None:
        self._backend, self._dense = backend, parameter.new_zeros(size, *parameter.shape)

    def add(self, position: int, term: Any) -> None:
        write(term, slice(0, 1), self._dense[position : position + 1], True, self._backend)

    def terms(self) -> list[Any]:
        return [self._dense]
