"""Places other than containers where code can leave a value: slots, class attributes, globals, closures' cells."""

import dis
import functools
from types import CodeType, MemberDescriptorType, ModuleType
from typing import Any

UNSET = object()


class Variable:
    """`holder` is a list of one item that stands for it, so that it can be treated as a container."""

    def __init__(self, owner: Any, name: str) -> None:
        """`owner` is an object, or the dict of a module's globals."""
        self.owner, self._name = owner, name
        self.holder = [self._value()]

    def _value(self) -> Any:
        if isinstance(self.owner, dict | type | ModuleType):
            return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self._name, UNSET)
        try:
            return getattr(self.owner, self._name)
        except (AttributeError, ValueError):
            return UNSET

    def read(self) -> None:
        self.holder[0] = self._value()

    def write(self) -> None:
        if (value := self.holder[0]) is self._value():
            return
        if isinstance(self.owner, dict):
            self.owner.pop(self._name) if value is UNSET else self.owner.update({self._name: value})
        else:
            kind = type if isinstance(self.owner, type) else object  # a frozen class forbids the usual way
            kind.__delattr__(self.owner, self._name) if value is UNSET else kind.__setattr__(
                self.owner, self._name, value
            )


@functools.lru_cache(maxsize=1024)
def stored_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code assigns to, and the attributes."""
    found = list(dis.get_instructions(code))
    return (
        frozenset(step.argval for step in found if step.opname == "STORE_GLOBAL"),
        frozenset(step.argval for step in found if step.opname == "STORE_ATTR"),
    )


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> tuple[str, ...]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(name for base in bases for name, v in vars(base).items() if type(v) is MemberDescriptorType)
