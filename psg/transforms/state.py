"""A model's state at the call: what a forward pass changed in it, and how to put it back."""

import operator
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress, filterfalse, repeat
from typing import Any

import torch
from torch import Tensor, nn

from psg._errors import PsgRuntimeError
from psg.transforms import torch_internals

_CONTAINERS = frozenset({dict, OrderedDict, list, set, deque})
_DELETED = object()
# Small buffers are copied up front, since some ops write to them unannounced. The rest are copied on a write.
_SMALL = 1 << 18


@dataclass(frozen=True)
class Change:
    name: str
    registered: bool  # a parameter or a buffer, not a plain attribute
    target: Any  # a tensor that was written, or a container that was edited
    key: Any  # the entry, if the container is a dict
    value: Any

    def apply(self) -> None:
        if isinstance(self.target, Tensor):
            _overwrite(self.target, self.value)
        elif not isinstance(self.target, dict):
            _refill(self.target, self.value)
        elif self.value is _DELETED:
            del self.target[self.key]
        else:
            self.target[self.key] = self.value


Changes = dict[tuple[int, Any], Change]


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) == (value.shape, value.dtype, value.device):
        tensor.data.copy_(value)
    else:
        tensor.data = value.clone()


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


def _edited(container: Any, content: Any) -> bool:
    if len(container) != len(content):
        return True
    if isinstance(container, dict):
        return not all(map(operator.is_, container.values(), content.values()))
    return bool(container != content) if isinstance(container, set) else not all(map(operator.is_, container, content))


def same_tensor(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device, a.layout) != (b.shape, b.dtype, b.device, b.layout):
        return False
    if a.layout is not torch.strided:
        a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # sparse tensors and wrappers have no storage
        return id(tensor)


class ModelState:
    """Covers parameters, buffers, and each module's attributes, down to the items of its lists, sets and dicts."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self._tensors: dict[int, Tensor] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._written: set[int] = set()
        self._by_address: dict[int, list[Tensor]] | None = None
        # A model has thousands of attributes, most of them empty tables of hooks, so these loops are left to C.
        namespaces = [vars(module) for module in self.modules.values()]
        values = list(chain.from_iterable(map(dict.values, namespaces)))
        kinds = list(map(type, values))
        containers = list(compress(values, map(_CONTAINERS.__contains__, kinds)))
        self._filled = [(container, container.copy()) for container in chain(namespaces, filter(None, containers))]
        self._empty = list(filterfalse(None, containers))
        tables = filter(None, chain.from_iterable(map(torch_internals.registered_tensors, self.modules.values())))
        registered = (tensor for table in tables for _, tensor in table.items() if tensor is not None)
        for tensor in chain(registered, compress(values, map(operator.is_, kinds, repeat(Tensor)))):
            self._track(tensor)
        self._versions = {key: torch_internals.version(tensor) for key, tensor in self._tensors.items()}
        self._autograd = [(p, p.requires_grad, p.grad) for p in self._tensors.values() if isinstance(p, nn.Parameter)]

    def _track(self, tensor: Tensor) -> None:
        if torch_internals.is_batched(tensor):
            return
        self._tensors[id(tensor)] = tensor
        if not isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL and tensor.layout is torch.strided:
            self._copy(tensor)

    def _copy(self, tensor: Tensor) -> None:
        if id(tensor) not in self._copies:
            memory = tensor.data
            self._copies[id(tensor)] = memory, memory.clone()

    def before_write(self, target: Tensor) -> None:
        """Saves whatever part of the model shares memory with `target`."""
        if self._by_address is None:
            self._by_address = {}
            for tensor in self._tensors.values():
                self._by_address.setdefault(_address(tensor), []).append(tensor)
        for tensor in self._by_address.get(_address(target), ()):
            self._copy(tensor)
            self._written.add(id(tensor))

    def before_backward(self) -> None:
        """Takes `.grad` out of the way of a backward pass that the loss starts itself."""
        for parameter, _, grad in self._autograd:
            if parameter.grad is grad:
                parameter.grad = None

    def take_changes(self, *, thorough: bool) -> Changes:
        """Puts the model back as it was, and returns what had changed.

        `thorough` also compares the buffers to which no write was seen, at the price of a wait for the device.
        """
        changes = [*self._take_edits(), *self._take_writes(thorough)]
        for parameter, requires_grad, grad in self._autograd:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
            if parameter.grad is not grad:
                parameter.grad = grad
        return {(id(change.target), change.key): change for change in changes}

    def _take_edits(self) -> Iterator[Change]:
        edited = [(container, content) for container, content in self._filled if _edited(container, content)]
        edited += [(container, type(container)()) for container in filter(None, self._empty)]
        for container, content in edited:
            now = container.copy()
            _refill(container, content)
            prefix, registered = self._locate(container)
            if not isinstance(container, dict):
                yield Change(prefix.rstrip("."), False, container, None, now)
                continue
            for key in now | content:
                if (value := now.get(key, _DELETED)) is not content.get(key, _DELETED):
                    yield Change(f"{prefix}{key}", registered, container, key, value)

    def _take_writes(self, thorough: bool) -> Iterator[Change]:
        touched = []
        for key, tensor in self._tensors.items():
            bumped = torch_internals.version(tensor) != self._versions[key]
            if bumped or key in self._written or (thorough and key in self._copies):
                self._versions[key] = torch_internals.version(tensor)
                touched.append(tensor)
        self._written.clear()
        # All are read before any is put back, since two may share memory.
        saved = [(tensor, *self._copies[id(tensor)]) for tensor in touched if id(tensor) in self._copies]
        changed = [(t, t.detach().clone()) for t, _, copy in saved if not same_tensor(t.detach(), copy)]
        for tensor, memory, _ in saved:
            tensor.data = memory
        for tensor, _ in changed:
            memory, copy = self._copies[id(tensor)]
            memory.copy_(copy)
        for tensor in touched:
            if id(tensor) not in self._copies:
                raise PsgRuntimeError(
                    f"the forward pass wrote to {self._name(tensor)[0]} from compiled or scripted code, where psg can "
                    "neither check nor undo the write. Make that update outside the loss."
                )
        for tensor, value in changed:
            yield Change(*self._name(tensor), tensor, None, value)

    def _locate(self, container: Any) -> tuple[str, bool]:
        """What to put before the container's keys, and whether it holds parameters or buffers."""
        for name, module in self.modules.items():
            prefix = f"{name}." if name else ""
            registered = any(container is table for table in torch_internals.registered_tensors(module))
            if registered or container is vars(module):
                return prefix, registered
            for attribute, value in vars(module).items():
                if value is container:
                    return f"{prefix}{attribute}.", False
        return "", False

    def _name(self, tensor: Tensor) -> tuple[str, bool]:
        model = self.modules[""]
        for name, value in (*model.named_parameters(), *model.named_buffers()):
            if value is tensor:
                return name, True
        return "a tensor attribute", False
