"""The Python objects that a call can reach, where each sample must find its own values and may leave its own edits."""

import enum
import functools
import gc
import inspect
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.autograd import Function

from psg.transforms import containers, torch_internals
from psg.transforms.containers import CONTAINERS
from psg.transforms.ragged import Ragged, rows_of
from psg.transforms.signals import Stop
from psg.transforms.unread import Unread
from psg.transforms.variables import Variable, slots_of, stored_names

# What lies beyond is not followed. A varying tensor from there stops the pass when it is used, as does one left there.
_MAX_VALUES = 20_000
_MAX_LENGTH = 2048
_ATOMS = frozenset((int, float, bool, complex, str, bytes, type(None)))


def is_fixture(value: Any) -> bool:
    """Whether it belongs to the program, not to its data."""
    return isinstance(value, type | ModuleType | enum.Enum)


def rebuilt(like: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(like), items) if hasattr(like, "_fields") else type(like)(items)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("psg", "logging", "threading")


class Rows:
    """Each sample's part of the values that vary. Use it below the vmap level."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.sources: dict[int, Any] = {}  # of each part
        self._parts: dict[int, Sequence[Any]] = {}

    def varies(self, value: Any) -> bool:
        if (kind := type(value)) is Tensor:
            return torch_internals.level_of(value) == self.level
        return kind is Ragged or kind is Unread or (issubclass(kind, tuple) and any(map(self.varies, value)))

    def of(self, value: Any, position: int) -> Any:
        if id(value) not in self._parts:
            if issubclass(type(value), tuple):
                items = [self.of(item, position) for item in value]
                return value if all(map(operator.is_, items, value)) else rebuilt(value, items)
            if not self.varies(value):
                return value
            parts = self._parts[id(value)] = value._rows() if type(value) is Unread else self._split(value)
            self.sources.update(dict.fromkeys(map(id, parts), value))
        return self._parts[id(value)][position]

    def _split(self, tensor: Tensor) -> Sequence[Tensor]:
        return rows_of(tensor, self.level) or ()


class Reach:
    """Follows attributes, items, closures, the globals that functions name, and the variables that they assign to."""

    def __init__(self, roots: Iterable[Any], rows: Rows) -> None:
        self._rows = rows
        self.seen: dict[int, Any] = {}
        self._filled: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        self._variables: dict[tuple[int, str], Variable] = {}
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # each with a copy
        self._varying: list[tuple[Any, Any]] = []
        pending = deque(roots)
        while pending and len(self.seen) < _MAX_VALUES:
            value = pending.popleft()
            if type(value) not in _ATOMS and id(value) not in self.seen:
                self.seen[id(value)] = value
                if type(value) in CONTAINERS and not value:
                    self._empty.append(value)
                else:
                    pending.extend(self._inside(value))
        varying = {id(container) for container, _ in self._varying}
        self._watch = containers.Watch([pair for pair in self._filled if id(pair[0]) not in varying], self._empty)
        self._held = [variable for variable in self._variables.values() if id(variable.holder) in varying]

    def _inside(self, value: Any) -> Iterable[Any]:
        kind: Any = type(value)
        if kind is Unread or issubclass(kind, Tensor):
            return ()
        if issubclass(kind, (*CONTAINERS, tuple)):
            attributes = () if kind in CONTAINERS else (getattr(value, "__dict__", None),)
            if len(value) > _MAX_LENGTH:
                return ()
            return (*(value if issubclass(kind, tuple) else self._hold(value)), *attributes)
        if kind is FunctionType:
            return self._used_by(value)
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if kind is CellType:
            return self._hold_variable(value, "cell_contents")
        if kind is np.ndarray and value.size <= _MAX_LENGTH and value.flags.writeable and value.dtype != object:
            self._arrays.append((value, value.copy()))
        if isinstance(value, type) and issubclass(value, Function):
            return value.forward, value.setup_context, value.backward
        if is_fixture(value) or _is_library(kind.__module__):
            return ()
        slots = [item for name in slots_of(kind) for item in self._hold_variable(value, name)]
        return getattr(value, "__dict__", None), *slots, *(_methods(kind) if issubclass(kind, nn.Module) else ())

    def _used_by(self, function: FunctionType) -> Iterable[Any]:
        home = function.__globals__
        if _is_library(home.get("__name__")):
            return ()
        found = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if self._rows.varies(function.__defaults__):
            found += self._hold_variable(function, "__defaults__")
        if str(home.get("__name__")).startswith("torch."):
            return found
        named = [home[name] for name in function.__code__.co_names if name in home]
        found += [value for value in named if type(value) is not FunctionType or value.__globals__ is home]
        variables, attributes = stored_names(function.__code__)
        for name in variables:
            found += self._hold_variable(home, name)
        by_name = "setattr" in function.__code__.co_names
        for owner in (*named, *gc.get_referents(*function.__closure__ or ())) if attributes or by_name else ():
            if isinstance(owner, type | ModuleType):
                plain = {name for name, value in vars(owner).items() if by_name and type(value) in _ATOMS}
                found += [item for name in attributes | plain for item in self._hold_variable(owner, name)]
        return found

    def _hold_variable(self, owner: Any, name: str) -> Iterable[Any]:
        if (id(owner), name) in self._variables:
            return ()
        variable = self._variables[id(owner), name] = Variable(owner, name)
        return self._hold(variable.holder)

    def _hold(self, container: Any) -> Iterable[Any]:
        self._filled.append(pair := (container, containers.snapshot(container)))
        values = pair[1].values() if isinstance(container, dict) else pair[1]
        if not isinstance(container, set) and any(map(self._rows.varies, values)):
            self._varying.append(pair)
        return values  # type: ignore[no-any-return]

    def for_sample(self, content: Any, position: int) -> Any:
        if isinstance(content, dict):
            return {key: self._rows.of(value, position) for key, value in content.items()}
        return [self._rows.of(value, position) for value in content]

    def enter(self, position: int) -> None:
        """Puts a sample's values in the place of all that vary."""
        self._given = {id(container): self.for_sample(content, position) for container, content in self._varying}
        for container, _ in self._varying:
            containers.refill(container, self._given[id(container)])
        for variable in self._held:
            variable.write()

    def leave(self) -> list[tuple[Any, Any, Any]]:
        """Puts everything back. Returns each container that the sample edited, with its content before and after."""
        for variable in self._variables.values():
            variable.read()
        edits = []
        for container, content in self._varying:
            if containers.edited(container, self._given[id(container)]):
                edits.append((container, content, containers.snapshot(container)))
            containers.refill(container, content)
        for container, content in self._watch.edits():
            edits.append((container, content, containers.snapshot(container)))
            containers.refill(container, content)
        for variable in self._variables.values() if edits else self._held:
            variable.write()
        if self._arrays and (
            written := [(array, copy) for array, copy in self._arrays if array.tobytes() != copy.tobytes()]
        ):
            for array, copy in written:
                array[...] = copy
            raise Stop("code that runs for each sample in turn writes to a NumPy array that all samples share")
        return edits

    def identity(self, container: Any) -> int:
        """Its key in `seen`, or that of the variable's owner."""
        return next((id(v.owner) for v in self._variables.values() if v.holder is container), id(container))

    def write_variables(self) -> None:
        """Call it after refilling containers, since some stand for variables."""
        for variable in self._variables.values():
            variable.write()


@functools.lru_cache(maxsize=1024)
def _methods(kind: type) -> tuple[Any, ...]:
    """A module's `forward`, and the methods that it names."""
    found = [inspect.getattr_static(kind, "forward", None)]
    for method in found:
        for name in method.__code__.co_names if type(method) is FunctionType else ():
            other = inspect.getattr_static(kind, name, None)
            if type(other) is FunctionType and other not in found and not hasattr(nn.Module, name):
                found.append(other)
    return tuple(found)
