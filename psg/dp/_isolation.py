"""Checks on some records that a `collate_fn` lets each row's gradient depend on its own record alone."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from psg._batch import Batch
from psg._comparison import Comparison
from psg._errors import PsgError, PsgValueError
from psg._frames import warn
from psg.dp._contents import bulk, copied, cut, equal, likeness
from psg.dp._keys import Key
from psg.dp._loading import Source
from psg.transforms.draws import python_states

_READ = 1024  # records of the first batch, at most
_KEPT = 32  # of those, from the shortest to the longest. A smaller batch is filled up from the dataset.
_COMPARED = 4  # rows whose gradients are taken
_TRIALS = 32  # of a random collate_fn, which may mix only now and then

_MIXES = (
    "That voids the guarantee, since one record could then move many rows. Mixup and statistics of the batch do this: "
    "transform records one at a time. So does padding that the model or the loss does not mask everywhere, as in a "
    "mean or a softmax over positions: pad to a fixed length, or mask it there."
)

Comparing = Callable[[Any], contextlib.AbstractContextManager[Comparison]]


def check(source: Source, indices: list[int], comparing: Comparing) -> None:
    """Raises if rows depend on other records. The model runs only where rows differ from records collated singly."""
    if source.stacks:
        return
    indices = list(dict.fromkeys(indices[:_READ] + source.spread(_KEPT)))[: max(_KEPT, min(len(indices), _READ))]
    with Key.of(0).in_global_generators(), contextlib.ExitStack() as stack:
        try:
            _Check(source, indices, lambda sample: stack.enter_context(comparing(sample))).run()
        except Exception as error:
            if not isinstance(error, PsgError):
                error.add_note(f"DPSGD was checking {source.name}, on single records and on other groups of them.")
            raise


def padding_rows(model: nn.Module) -> dict[str, int]:
    """Rows of embeddings that are not updated while they are zero, since that may be all that hides the padding."""
    rows = {
        f"{name}.weight".lstrip("."): module.padding_idx
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and module.padding_idx is not None
    }
    named = dict(model.named_parameters(remove_duplicate=False)) if rows else {}
    uses = Counter(id(parameter) for parameter in named.values() if parameter.requires_grad)
    return {name: row for name, row in rows.items() if uses[id(named.get(name))] == 1}  # a tied row has a gradient


def warn_of_lost_gradients(rows: dict[str, int], parameters: dict[str, nn.Parameter], sums: dict[str, Tensor]) -> None:
    """For a table that code ties by a call. Whether a row is updated must not turn on the data, so it stays zero."""
    for name, row in rows.items():
        if sums[name][row].any() and not parameters[name][row].any():
            warn(
                f"row {row} of {name} has a gradient, but DPSGD keeps a padding row at zero once it is zero. To train "
                "it, give it other values, or share the weight with a layer that uses it."
            )


class _Check:
    def __init__(self, source: Source, indices: list[int], begin: Callable[[Any], Comparison]) -> None:
        self._source, self._begin = source, begin
        self._comparison: Comparison | None = None
        self._drew = self._warned = False
        self._end: Any = None  # where the last collation left the global generators
        # Fetched once, so that the dataset's own augmentation makes no difference.
        self._records = {} if source.fetches_together else {index: source.records([index])[0] for index in indices}
        self._alone = {index: self._collate([index]) for index in indices}
        by_size = sorted(indices, key=lambda index: -bulk(self._alone[index]))
        kept = {by_size[place] for place in np.linspace(0, len(indices) - 1, _KEPT).astype(int)}
        self._indices = [index for index in indices if index in kept]
        self._by_size = [index for index in by_size if index in kept]

    def _collate(self, indices: list[int], trial: int = 0) -> Any:
        """The same trial gets the same random numbers."""
        with Key.of(trial).in_global_generators():
            start = _positions()
            records = [copied(self._records[i]) for i in indices] if self._records else self._source.records(indices)
            batch = self._source.collate(records, len(indices))
            self._end = _positions()
        self._drew |= self._end != start
        return batch

    def _rows(self, indices: list[int], trial: int = 0) -> list[Any]:
        return list(map(Batch(self._collate(indices, trial)).one, range(len(indices))))

    def run(self) -> None:
        few = self._by_size[:: max(1, len(self._by_size) // 8)]
        for trial in range(_TRIALS):
            if not equal(self._collate(few, trial), self._collate(few, trial)):
                raise PsgValueError(
                    f"{self._source.name} gives the same records another batch each time, from a generator or a state "
                    "of its own, so psg cannot check that it keeps them apart. Draw from the global generators of "
                    "torch, Python or NumPy, which DPSGD seeds for each batch, or augment in a plain __getitem__."
                )
        if self._drew:
            self._check_random(few[0], few[1:], self._by_size[-1])
        else:
            self._check_fixed()

    def _check_fixed(self) -> None:
        rows = dict(zip(self._indices, self._rows(self._indices), strict=True))
        # collate_fn may sort the records, so each is given the row that holds most of it, if there is one.
        pairs, lost = {}, []
        for index in self._by_size:
            alone = self._alone[index]
            if index in rows and likeness(rows[index], alone) == 1:
                pairs[index] = rows.pop(index)
            elif likeness(rows[best := max(rows, key=lambda place: likeness(rows[place], alone))], alone) > 0.5:
                pairs[index] = rows.pop(best)
            else:
                lost.append(index)
        pairs |= {index: rows.pop(index) for index in lost if index in rows}
        pairs |= dict(zip([index for index in lost if index not in pairs], rows.values(), strict=True))
        differing = [index for index in reversed(self._by_size) if not equal(pairs[index], self._alone[index])]
        changed = [index for index in differing if likeness(pairs[index], self._alone[index]) < 1]
        for index in _some(changed) + _some([index for index in differing if index not in changed]):
            self._compare(index, pairs[index], [self._alone[index]], "when it is collated alone")

    def _check_random(self, longest: int, others: list[int], shortest: int) -> None:
        """A record that is collated alone gets other random numbers, so batches are compared in which it does not."""
        compared = 0
        for trial in range(_TRIALS):
            copies, end = self._rows([longest] * (1 + len(others)), trial), self._end
            for place in sorted({0, len(others) // 2, len(others)}):
                rows = self._rows([*others[:place], longest, *others[place:]], trial)
                # Where records take more or fewer numbers, those for a later place are not the same.
                if any(map(equal, rows, copies)) or (place and self._end != end):
                    continue
                if (compared := compared + 1) <= _COMPARED:
                    self._compare(longest, rows[place], [copies[place]], "in the same row among copies of itself")
        for trial in range(_COMPARED):
            row, other = (self._rows([first, shortest], trial)[1] for first in (longest, shortest))
            if bulk(row) > bulk(other):
                self._compare(shortest, row, [cut(row, other, end) for end in (False, True)], "without its padding")

    def _compare(self, index: int, row: Any, others: list[Any], how: str) -> None:
        """One of `others` must have the gradient of `row`, and leave the model's buffers as it does."""
        if self._comparison is None:
            self._comparison = self._begin(row)
        gaps = []
        for other in others:
            gap, buffer = self._comparison.between(row, other)
            if buffer:
                raise PsgValueError(
                    f"what the forward pass writes to {buffer} depends on the batch's other records, as on their "
                    "longest length, and would be saved without noise. Pad to a fixed length, or size it beforehand."
                )
            if not gap:
                return
            gaps.append(gap)
        if bulk(row) == bulk(others[0]) or not self._comparison.is_random(row):
            raise PsgValueError(
                f"{self._source.name} makes a row's loss depend on other records: in a batch, the gradient of record "
                f"{index} differs by {100 * min(gaps):.3g}% from its gradient {how}. {_MIXES}"
            )
        if not self._warned:
            self._warned = True
            warn(
                "DPSGD cannot check that padding leaves the gradients as they are, since the loss draws random numbers "
                "even in eval mode. The guarantee holds only if it does."
            )


def _some(indices: list[int]) -> list[int]:
    return indices[:: -(-len(indices) // _COMPARED) or 1]


def _positions() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy().tobytes(), python_states()
