"""Factors so small that their launches would cost more than their arithmetic. Like ones are materialised as one."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from psg.factors._backend import Backend
from psg.factors._base import Factor, write
from psg.factors._gradient import refuse_overwritten, stamp, unchanged
from psg.factors._parts import Stored
from psg.factors._plan import Plan
from psg.transforms.torch_internals import writes_to
from psg_kernels._blocks import wide

_Layer = tuple[Sequence[Any], Callable[..., Sequence[Factor]], Sequence[Tensor], int]  # with the operands' stamp


class Backlog:
    """Keeps the only term of a parameter's gradient, if it is tiny, until the end of the pass."""

    def __init__(self, parameters: dict[str, Tensor], backend: Backend, limit: int) -> None:
        self._parameters, self._backend, self._limit = parameters, backend, limit
        self.terms: dict[str, Factor] = {}
        self._stamps: dict[str, int] = {}
        self._layers: dict[Hashable, list[_Layer]] = {}  # like ones together

    def offer(self, name: str, term: Any) -> bool:
        if not isinstance(term, Factor) or not 0 < math.prod(term.shape) <= self._limit:
            return False
        for tensor in term._tensors:
            if not 0 < tensor.numel() <= self._limit:
                return False
        self.terms[name] = term
        self._stamps[name] = stamp(term)
        return True

    def offer_layer(self, names: Sequence[Any], factors: Callable[..., Any], operands: Sequence[Tensor]) -> bool:
        """Keeps a layer's operands, and makes its factors only once those of like layers are joined."""
        key: list[Any] = [factors, names[-1] is None, (weight := self._parameters[names[0]]).dtype]
        for tensor in operands:
            if not 0 < tensor.numel() <= self._limit:
                return False
            key += tensor.shape, tensor.dtype
        if not 0 < operands[0].shape[0] * weight.numel() <= self._limit:
            return False
        self._layers.setdefault(tuple(key), []).append((names, factors, operands, writes_to(operands)))
        return True

    def stored_layers(self, otherwise: Callable[[str, Factor], None]) -> Iterator[Stored]:
        """As `stored`, for the layers."""
        while self._layers:
            layers = self._layers.popitem()[1]
            for names, _, operands, before in layers:
                refuse_overwritten(names[0], writes_to(operands), before)
            names, factors, operands, _ = layers[0]
            places = [place for place, name in enumerate(names) if name is not None]
            own = factors(*operands)
            stored = [place for place in places if len(layers) > 1 and self._is_stored(names[place], own[place])]
            if stored:
                whole = factors(*map(torch.cat, zip(*[layer[2] for layer in layers], strict=True)))
                for place in stored:
                    yield self._store([layer[0][place] for layer in layers], whole[place])
            for names, _, operands, _ in layers if stored != places else ():
                for place, term in enumerate(own if names is layers[0][0] else factors(*operands)):
                    if place in places and place not in stored:
                        otherwise(names[place], term)

    def withdraw(self, name: str) -> Factor:
        return unchanged(name, self.terms.pop(name), self._stamps.pop(name))

    def stored(self, otherwise: Callable[[str, Factor], None]) -> Iterator[Stored]:
        """Empties the backlog. A term with no peer, or that the cost model would not store, goes to `otherwise`."""
        terms = {name: self.withdraw(name) for name in list(self.terms)}
        groups: dict[Hashable, list[str]] = {}
        for name, term in terms.items():
            layout = [(tensor.shape, tensor.dtype) for tensor in term._tensors]
            key = (type(term), term._kind(), term.shape, self._parameters[name].dtype, *layout)
            groups.setdefault(key, []).append(name)
        for names in groups.values():
            first = terms[names[0]]
            if len(names) > 1 and self._is_stored(names[0], first):
                yield self._store(names, first._for_all([terms[name] for name in names]))
            else:
                for name in names:
                    otherwise(name, terms[name])

    def _is_stored(self, name: str, term: Factor) -> bool:
        (plan := Plan(self._parameters[name], self._backend)).add(term)
        return plan.method == "store"

    def _store(self, names: Sequence[str], whole: Factor) -> Stored:
        parameter = self._parameters[names[0]]
        stored = parameter.new_empty(whole.shape, dtype=wide(parameter.dtype))
        write(whole, slice(0, whole.shape[0]), stored, False, self._backend)
        return tuple(names), stored.view(len(names), -1, *whole.shape[1:])
