"""Checks on some records that a `collate_fn` lets each row's gradient depend on its own record alone."""

import contextlib
import copy
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psg._batch import Batch, leaves, map_leaves
from psg._comparison import Comparison
from psg._errors import PsgValueError
from psg.dp._keys import Key
from psg.dp._loading import Source

_READ = 1024  # records of the first batch, at most
_KEPT = 32  # of those, from the shortest to the longest. A smaller batch is filled up from the dataset.
_COMPARED = 4  # rows whose gradients are taken
_TRIALS = 32  # of a random collate_fn, which may mix only now and then

_MIXES = (
    "That voids the guarantee, since one record could then move many rows. Mixup and statistics of the batch do this, "
    "and so does padding that the model or the loss does not mask. Mask the padding, or pad to a fixed length, and "
    "transform records one at a time."
)

Comparing = Callable[[Any], contextlib.AbstractContextManager[Comparison]]


def check(source: Source, indices: list[int], comparing: Comparing) -> None:
    """Raises if rows depend on other records. The model runs only where rows differ from records collated singly."""
    if source.stacks:
        return
    spread = np.linspace(0, len(source.dataset) - 1, _KEPT).astype(int).tolist()
    indices = list(dict.fromkeys(indices[:_READ] + spread))[: max(_KEPT, min(len(indices), _READ))]
    with Key.of(0).in_global_generators(), contextlib.ExitStack() as stack:
        _Check(source, indices, lambda sample: stack.enter_context(comparing(sample))).run()


class _Check:
    def __init__(self, source: Source, indices: list[int], begin: Callable[[Any], Comparison]) -> None:
        self._source, self._begin = source, begin
        self._comparison: Comparison | None = None
        self._drew = False  # whether collate_fn has used a global generator
        self._records: dict[int, Any] = {}
        for index in indices:
            records = source.records([index])
            if not isinstance(records, list | tuple) or len(records) != 1:  # the dataset has collated them itself
                self._records.clear()
                break
            self._records[index] = records[0]
        self._alone = {index: self._collate([index]) for index in indices}
        by_size = sorted(indices, key=lambda index: -_bulk(self._alone[index]))
        kept = {by_size[place] for place in np.linspace(0, len(indices) - 1, _KEPT).astype(int)}
        self._indices = [index for index in indices if index in kept]
        self._by_size = [index for index in by_size if index in kept]

    def _collate(self, indices: list[int], trial: int = 0) -> Any:
        """The same trial gets the same random numbers."""
        with Key.of(trial).in_global_generators():
            start = _positions()
            if self._records:
                records = [map_leaves(_copied, self._records[index]) for index in indices]
            else:
                records = self._source.records(indices)
            batch = self._source.collate(records, len(indices))
            self._drew |= _positions() != start
        return batch

    def run(self) -> None:
        few = self._by_size[:: max(1, len(self._by_size) // 8)]
        for trial in range(_TRIALS):
            if not _equal(self._collate(few, trial), self._collate(few, trial)):
                raise PsgValueError(
                    "collate_fn gives the same records another batch each time, from a generator or a state of its "
                    "own, so psg cannot check that it keeps them apart. Draw from the global generators of torch, "
                    "Python or NumPy, which DPSGD seeds for each batch, or augment in the dataset's __getitem__."
                )
        if self._drew:
            self._check_random(few)
        else:
            self._check_fixed()

    def _check_fixed(self) -> None:
        together = Batch(self._collate(self._indices))
        rows = {index: together.one(place) for place, index in enumerate(self._indices)}
        # collate_fn may sort the records, so each is given a row that holds it, as far as that goes.
        pairs, lost = {}, []
        for index in self._by_size:
            places = [index, *rows] if index in rows else list(rows)
            if (place := next((p for p in places if _holds(rows[p], self._alone[index])), None)) is None:
                lost.append(index)
            else:
                pairs[index] = rows.pop(place)
        padded = [index for index in reversed(pairs) if not _equal(pairs[index], self._alone[index])]
        pairs |= {index: rows.pop(index) for index in lost if index in rows}
        pairs |= dict(zip([index for index in lost if index not in pairs], rows.values(), strict=True))
        for index in _some(lost) + _some(padded):
            self._compare(index, pairs[index], [self._alone[index]], "when it is collated alone")

    def _check_random(self, few: list[int]) -> None:
        """A record that is collated alone gets other random numbers, so batches are compared in which it does not."""
        longest, shortest = few[0], self._by_size[-1]
        compared = 0
        for trial in range(_TRIALS):
            row, other = (Batch(self._collate(indices, trial)).one(0) for indices in (few, [longest] * len(few)))
            if not _equal(row, other) and (compared := compared + 1) <= _COMPARED:
                self._compare(longest, row, [other], "beside copies of itself")
        for trial in range(_COMPARED):
            row, other = (Batch(self._collate([first, shortest], trial)).one(1) for first in (longest, shortest))
            if _bulk(row) > _bulk(other):
                self._compare(shortest, row, [_cut(row, other, end) for end in (False, True)], "without its padding")

    def _compare(self, index: int, row: Any, others: list[Any], how: str) -> None:
        """One of `others` must have the gradient of `row`."""
        if self._comparison is None:
            self._comparison = self._begin(row)
        gaps = []
        for other in others:
            gaps.append(self._comparison.gap(row, other))
            if not gaps[-1]:
                return
        if _bulk(row) != _bulk(others[0]) and self._comparison.is_random(row):
            warnings.warn(
                "DPSGD cannot check that padding leaves the gradients as they are, since the loss draws random numbers "
                "even in eval mode. The guarantee holds only if it does.",
                stacklevel=7,
            )
            return
        raise PsgValueError(
            f"collate_fn makes a row's loss depend on other records: in a batch, the gradient of record {index} "
            f"differs by {100 * min(gaps):.2g}% from its gradient {how}. {_MIXES}"
        )


def _some(indices: list[int]) -> list[int]:
    return indices[:: -(-len(indices) // _COMPARED) or 1]


def _positions() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state(legacy=False)
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), repr(numpy["state"].get("pos", numpy["state"]))


def _copied(leaf: Any) -> Any:
    """For a collate_fn that writes to its records. A deep copy of a view would copy the whole dataset."""
    return leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf) if isinstance(leaf, np.ndarray) else leaf


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _bulk(batch: Any) -> int:
    return sum(int(np.prod(leaf.shape)) for leaf in leaves(batch).values() if _is_array(leaf))


def _equal(a: Any, b: Any) -> bool:
    first, second = leaves(a), leaves(b)
    return first.keys() == second.keys() and all(_equal_leaves(first[path], second[path]) for path in first)


def _equal_leaves(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if _is_array(a):
        return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
    if type(a).__eq__ is object.__eq__:
        return not callable(a) and hasattr(a, "__dict__") and _equal(vars(a), vars(b))
    return bool(a == b or (a != a and b != b))


def _cut(row: Any, like: Any, end: bool) -> Any:
    """`row` in the shapes of `like`: what stands at the start of each axis, or at its `end`."""
    paths, shapes = iter(leaves(row)), {path: leaf.shape for path, leaf in leaves(like).items() if _is_array(leaf)}

    def cut(leaf: Any) -> Any:
        shape = shapes.get(next(paths))
        if shape is None or not _is_array(leaf) or len(shape) != leaf.ndim:
            return leaf
        sizes = zip(leaf.shape, shape, strict=True)
        return leaf[tuple(slice(max(0, size - wanted), None) if end else slice(wanted) for size, wanted in sizes)]

    return map_leaves(cut, row)


def _holds(row: Any, alone: Any) -> bool:
    """Whether `row` is `alone` with padding. Plain values, such as the longest length, may differ."""

    def arrays(batch: Any) -> dict[str, Any]:
        return {path: leaf for path, leaf in leaves(batch).items() if _is_array(leaf)} or batch

    return any(_equal(arrays(_cut(row, alone, end)), arrays(alone)) for end in (False, True))
