"""Factors so small that their launches would cost more than their arithmetic. Like ones are materialised as one."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from psg.factors._backend import Backend
from psg.factors._base import Factor, write
from psg.factors._gradient import stamp, unchanged
from psg.factors._parts import Stack
from psg.factors._plan import Plan
from psg_kernels._blocks import wide


class Backlog:
    """Keeps the only term of a parameter's gradient, if it is tiny, until the end of the pass."""

    def __init__(self, parameters: dict[str, Tensor], backend: Backend, limit: int) -> None:
        self._parameters, self._backend, self._limit = parameters, backend, limit
        self.terms: dict[str, Factor] = {}
        self._stamps: dict[str, int] = {}

    def offer(self, name: str, term: Any) -> bool:
        if not isinstance(term, Factor) or not 0 < math.prod(term.shape) <= self._limit:
            return False
        for tensor in term._tensors:
            if not 0 < tensor.numel() <= self._limit:
                return False
        self.terms[name] = term
        self._stamps[name] = stamp(term)
        return True

    def withdraw(self, name: str) -> Factor:
        return unchanged(name, self.terms.pop(name), self._stamps.pop(name))

    def stacks(self, otherwise: Callable[[str, Factor], None]) -> Iterator[Stack]:
        """Empties the backlog. A term with no peer, or that the cost model would not store, goes to `otherwise`."""
        terms = {name: self.withdraw(name) for name in list(self.terms)}
        groups: dict[Hashable, list[str]] = {}
        for name, term in terms.items():
            layout = [(tensor.shape, tensor.dtype) for tensor in term._tensors]
            key = (type(term), term._kind(), term.shape, self._parameters[name].dtype, *layout)
            groups.setdefault(key, []).append(name)
        for names in groups.values():
            first, parameter = terms[names[0]], self._parameters[names[0]]
            (plan := Plan(parameter, self._backend)).add(first)
            if len(names) == 1 or plan.method != "store":
                for name in names:
                    otherwise(name, terms[name])
                continue
            whole = first._for_all([terms[name] for name in names])
            stored = parameter.new_empty(whole.shape, dtype=wide(parameter.dtype))
            write(whole, slice(0, len(stored)), stored, False, self._backend)
            yield Stack(tuple(names), stored.view(len(names), *first.shape), self._backend)
