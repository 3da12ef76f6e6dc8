"""Batch rules for torch functions: the table, the calling convention and the checks on what a rule returns."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from psg._errors import PsgTypeError, PsgValueError
from psg.transforms import torch_internals
from psg.transforms.ops import Function, describe

_F = TypeVar("_F", bound=Function)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True, slots=True)
class VmapInfo:
    """A rule's first argument."""

    batch_size: int
    randomness: str = "different"


def _positional(function: Function) -> list[tuple[str, Any]]:
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind in _POSITIONAL]


class Rule:
    """A batch rule, with what it takes to call it in one form however the op was called."""

    def __init__(self, function: Function, op: Function) -> None:
        self.function = function
        self.label = f"the rule {getattr(function, '__qualname__', function)} for {describe(op).name}"
        self._signature = inspect.signature(function)
        variadic = any(p.kind is p.VAR_POSITIONAL for p in self._signature.parameters.values())
        own = _positional(function)
        if len(own) < 3 and not variadic:
            raise PsgTypeError(f"{self.label} must take (info, in_dims, *args), but it takes {self._signature}")
        # torch's C functions have no signature, so there the rule's own names say where a keyword belongs.
        self._parameters = (inspect.isfunction(op) and _positional(op)) or own[2:]
        self._capacity = None if variadic else len(own) - 2
        self._accepted: set[tuple[Any, ...]] = set()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The call with keywords and defaults moved into their positions, and the keywords that have none."""
        bound, rest = list(args), dict(kwargs)
        for name, default in self._parameters[len(args) :]:
            if name not in rest and default is _REQUIRED:
                break
            bound.append(rest.pop(name, default))
        # A rule need not list trailing options, as long as the call leaves them alone.
        while self._capacity is not None and self._capacity < len(bound) <= len(self._parameters):
            if isinstance(bound[-1], Tensor) or bound[-1] != self._parameters[len(bound) - 1][1]:
                break
            bound.pop()
        if (form := (len(bound), *rest)) not in self._accepted:
            try:
                self._signature.bind(None, None, *bound, **rest)
            except TypeError as error:
                raise PsgTypeError(f"{self.label} cannot take this call's arguments: {error}") from None
            self._accepted.add(form)
        return bound, rest

    def wrap_result(self, result: Any, level: int, batch_size: int) -> Any:
        """Checks a rule's `(output, out_dims)` and hides the output's batch axes."""
        if type(result) is not tuple or len(result) != 2:
            raise PsgTypeError(f"{self.label} must return a pair (output, out_dims), not {_sketch(result)}")
        return self._wrap(result[0], result[1], level, batch_size)

    def _wrap(self, output: Any, dims: Any, level: int, batch_size: int) -> Any:
        if dims is None:
            return output
        if isinstance(output, Tensor) and not isinstance(dims, list | tuple | dict):
            if type(dims) is not int or not -output.ndim <= dims < output.ndim:
                raise PsgValueError(f"{self.label} returned out_dims={dims!r}, which is no axis of {_sketch(output)}")
            if output.shape[dims] != batch_size:
                raise PsgValueError(
                    f"{self.label} returned {_sketch(output)} with out_dims={dims}, but the batch size is {batch_size}"
                )
            return torch_internals.wrap(output, level, dims % output.ndim)
        if output is None:
            return None
        if isinstance(output, list | tuple):
            each = [dims] * len(output) if isinstance(dims, int) else dims
            if isinstance(each, list | tuple) and len(each) == len(output):
                items = [self._wrap(item, dim, level, batch_size) for item, dim in zip(output, each, strict=True)]
                return type(output)(*items) if hasattr(output, "_make") else type(output)(items)
        raise PsgValueError(f"{self.label} returned out_dims={dims!r}, which does not fit its output {_sketch(output)}")


def _sketch(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_sketch, value))})"
    return f"Tensor{list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


RULES: dict[Function, Rule] = {}


def _reaches_modes(op: Function) -> bool:
    if inspect.isclass(op) or inspect.ismethod(op) or isinstance(op, torch.nn.Module):
        return False
    if not inspect.isfunction(op):
        return True
    return "handle_torch_function" in op.__code__.co_names or torch.overrides.resolve_name(op) is not None


def register_vmap(op: Function) -> Callable[[_F], _F]:
    """Registers the decorated function as the batch rule of the torch function or custom operator `op`.

    The rule is called as `rule(info, in_dims, *args)` and returns `(output, out_dims)`, or `NotImplemented` to leave
    the call to PyTorch's own rule. Batch axes arrive at 0, and `in_dims` mirrors the arguments with 0 or None.
    A trainable parameter arrives expanded to `[B, *shape]`, so a rule that treats it as any other batched argument is
    correct. Ordinary autograd differentiates the rule.

    >>> import psg, torch
    >>> @psg.register_vmap(torch.special.ndtr)
    ... def ndtr_rule(info, in_dims, x):
    ...     return torch.special.ndtr(x), 0
    """
    op = torch_internals.operator_of(op)
    if not callable(op) or not _reaches_modes(op):
        raise PsgTypeError(
            f"register_vmap needs a torch function, a Tensor method or a custom operator, and {op!r} is none of these. "
            "Make a function of your own one with torch.library.custom_op or torch.overrides.wrap_torch_function."
        )

    op = describe(op).function

    def register(function: _F) -> _F:
        if not callable(function):
            raise PsgTypeError(f"a rule must be a function, not {type(function).__name__}")
        if op in RULES:
            raise PsgValueError(f"{describe(op).name} already has a batch rule: {RULES[op].label}")
        RULES[op] = Rule(function, op)
        return function

    return register
