"""Reads and refills Python's mutable containers, whatever a subclass forbids or alters."""

import argparse
import enum
import functools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

CONTAINERS = (OrderedDict, dict, list, set, deque)


@functools.cache
def _plain_type(kind: type) -> Any:
    """The built-in container that `kind` is or extends."""
    return next((plain for plain in CONTAINERS if issubclass(kind, plain)), None)


def _is_helper(kind: type) -> bool:
    """Whether its instances are plain objects with attributes, such as a config or a schedule that a module keeps."""
    if kind is SimpleNamespace or kind is argparse.Namespace:
        return True
    home = str(kind.__module__).partition(".")[0]
    if home in sys.stdlib_module_names or home in ("torch", "numpy", "psg"):
        return False
    others = (*CONTAINERS, tuple, type, ModuleType, enum.Enum, torch.Tensor, torch.nn.Module)
    return bool(kind.__dictoffset__) and not issubclass(kind, others)


is_helper: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_helper)


def snapshot(container: Any) -> Any:
    if type(container) in CONTAINERS:
        return container.copy()
    plain = _plain_type(type(container))  # type: ignore[arg-type]
    return dict(plain.items(container)) if isinstance(container, dict) else plain(plain.__iter__(container))


def refill(container: Any, content: Any) -> None:
    plain = _plain_type(type(container))  # type: ignore[arg-type]
    plain.clear(container)
    if plain is OrderedDict:  # whose `update` goes through a subclass's `__setitem__`
        for key, value in content.items():
            plain.__setitem__(container, key, value)
    else:
        (plain.update if isinstance(container, dict | set) else plain.extend)(container, content)


def values_of(dicts: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(map(operator.methodcaller("values"), dicts))


def edited(container: Any, content: Any) -> bool:
    """Whether the container differs from its snapshot."""
    if len(container) != len(content):
        return True
    if isinstance(container, dict):
        return not all(map(operator.is_, container.values(), content.values()))
    return bool(container != content) if isinstance(container, set) else not all(map(operator.is_, container, content))


class Watch:
    """Finds the containers that have been edited. Mostly none has, which one loop in C can tell of all the dicts."""

    def __init__(self, filled: list[tuple[Any, Any]], empty: list[Any]) -> None:
        """`filled` has each container with its snapshot."""
        self._filled, self._empty = filled, empty
        self._dicts = [container for container, _ in filled if isinstance(container, dict)]
        self._others = [pair for pair in filled if not isinstance(pair[0], dict)]
        self._sizes, self._values = list(map(len, self._dicts)), list(values_of(self._dicts))

    def edits(self) -> list[tuple[Any, Any]]:
        """Each edited container, with its snapshot."""
        same = not self._dicts or (
            list(map(len, self._dicts)) == self._sizes and all(map(operator.is_, values_of(self._dicts), self._values))
        )
        found = [pair for pair in (self._others if same else self._filled) if edited(*pair)]
        if not any(self._empty):
            return found
        return found + [(container, {}) for container in {id(c): c for c in filter(None, self._empty)}.values()]
