"""Looks at what records and batches hold, whatever their containers."""

import copy
import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psg._batch import leaves, map_leaves


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _arrays(batch: Any) -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves(batch).items() if _is_array(leaf)}


def copied(record: Any) -> Any:
    """A deep copy of a view would copy the whole dataset."""
    return map_leaves(lambda v: v.clone() if isinstance(v, Tensor) else copy.copy(v) if _is_array(v) else v, record)


def bulk(batch: Any) -> int:
    return sum(math.prod(array.shape) for array in _arrays(batch).values())


def digest(batch: Any) -> str:
    """Of the arrays, or else of the strings. Strings beside arrays are often paths, which differ between machines."""
    total = hashlib.sha256()
    for leaf in (_arrays(batch) or leaves(batch)).values():
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        if isinstance(leaf, str) or (isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject):
            total.update(leaf.encode(errors="replace") if isinstance(leaf, str) else leaf.tobytes())
    return total.hexdigest()


def equal(a: Any, b: Any) -> bool:
    first, second = leaves(a), leaves(b)
    return first.keys() == second.keys() and all(_equal_leaves(first[path], second[path]) for path in first)


def _equal_leaves(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if _is_array(a):
        return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
    if type(a).__eq__ is object.__eq__:
        return not callable(a) and hasattr(a, "__dict__") and equal(vars(a), vars(b))
    return bool(a == b or (a != a and b != b))


def cut(row: Any, like: Any, end: bool) -> Any:
    """`row` in the shapes of `like`: what stands at the start of each axis, or at its `end`.

    Plain values are those of `like`, since one may be the padded length.
    """
    paths, models = iter(leaves(row)), leaves(like)

    def cut_leaf(leaf: Any) -> Any:
        model = models.get(next(paths), leaf)
        if not (_is_array(leaf) and _is_array(model)) or model.ndim != leaf.ndim:
            return leaf if _is_array(leaf) else model
        sizes = zip(leaf.shape, model.shape, strict=True)
        return leaf[tuple(slice(max(0, size - wanted), None) if end else slice(wanted) for size, wanted in sizes)]

    return map_leaves(cut_leaf, row)


def likeness(row: Any, alone: Any) -> float:
    """The share of the values of `alone` that are in arrays which `row` holds too, with or without padding."""
    if not bulk(alone):
        return float(equal(row, alone))

    def shared(trimmed: dict[str, Any]) -> int:
        return sum(bulk(array) for path, array in _arrays(alone).items() if _equal_leaves(array, trimmed.get(path)))

    return max(shared(leaves(cut(row, alone, end))) for end in (False, True)) / bulk(alone)
