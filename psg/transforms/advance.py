"""Decides which of the changes that a forward pass made to the model may stay: those that no sample influenced."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from psg._errors import PsgRuntimeError
from psg.transforms import torch_internals
from psg.transforms.ragged import Ragged
from psg.transforms.state import Change, Changes, same_tensor

_SEQUENCES = (list, tuple, deque)
_PLAIN = (int, float, complex, str, bytes, type(None))


def _contents(value: Any, depth: int = 4) -> Iterator[Any]:
    """The values inside containers, with any other object followed by the values of its attributes."""
    if isinstance(value, dict):
        inner: Any = value.values()
    elif isinstance(value, (*_SEQUENCES, set)):
        inner = value
    else:
        yield value
        inner = () if isinstance(value, Tensor) or callable(value) else getattr(value, "__dict__", {}).values()
    if depth:
        for item in inner:
            yield from _contents(item, depth - 1)


def is_activation(change: Change) -> bool:
    """Whether the new value is a part of this pass, such as an attention map that a module keeps."""
    return change.transient or any(
        isinstance(item, Tensor)
        and (type(item) is Ragged or torch_internals.is_batched(item) or item.grad_fn is not None)
        for item in _contents(change.value)
    )


def holds_data(change: Change) -> bool:
    """Whether the new value is more than flags and hooks."""
    return any(not (item is None or isinstance(item, bool) or callable(item)) for item in _contents(change.value))


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return same_tensor(a.detach(), b.detach())
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, _SEQUENCES):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, (*_PLAIN, set)) and a == b


def _may_be_a_flag(change: Change) -> bool:
    value = change.value
    return not (change.registered and isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 1)


class Advance:
    """The changes on which every pass so far agrees. Each pass starts from the state at the call."""

    def __init__(self) -> None:
        self.changes: Changes = {}
        self.dropped: Changes = {}  # the others
        self._first = True

    def agree(self, changes: Changes) -> None:
        activations = {key: c for key, c in changes.items() if not c.registered and is_activation(c)}
        self.dropped |= activations
        changes = {key: change for key, change in changes.items() if key not in activations}
        if self._first:
            self.changes, self._first = changes, False
            return
        for key, change in (self.changes | changes).items():
            if key in self.changes and key in changes and _same(self.changes[key].value, changes[key].value):
                continue
            self._reject(key, change)

    def reject_all(self) -> None:
        for key, change in list(self.changes.items()):
            self._reject(key, change)

    def _reject(self, key: tuple[int, Any], change: Change) -> None:
        if change.registered:
            raise PsgRuntimeError(
                f"the forward pass writes to {change.name}, and what it writes differs from sample to sample. That "
                "would leave sample data in the model with no clipping and no noise. Turn the update off (often with "
                ".eval() on that module), or make it outside the loss."
            )
        self.changes.pop(key, None)
        self.dropped[key] = change
        if not all(isinstance(item, (*_PLAIN, Tensor)) for item in _contents(change.value)):
            # An object that is built on first use often has a flag that says so, which must not outlive it.
            self.changes = {key: change for key, change in self.changes.items() if change.registered}

    def may_be_torn(self) -> bool:
        """Whether a change that stays may vouch for one that does not, as a cache's key does for its tensor."""
        return bool(self.dropped) and any(map(_may_be_a_flag, self.changes.values()))

    def flags(self, again: Changes | None) -> set[str]:
        """The names of such changes. `again` is what differs from the start after `apply` and one more pass."""
        if again is not None and self.dropped.keys() <= again.keys():
            return set()
        return {
            change.name
            for key, change in self.changes.items()
            if _may_be_a_flag(change) and (again is None or (key in again and _same(change.value, again[key].value)))
        }

    def withdraw(self, names: set[str]) -> None:
        self.changes = {key: change for key, change in self.changes.items() if change.name not in names}

    def apply(self) -> None:
        for change in self.changes.values():
            change.apply()
