"""Every use of torch's private API. tests/test_torch_internals.py has a test for each."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as _untyped

_C: Any = _untyped

is_batched: Callable[[Tensor], bool] = _C.is_batchedtensor
current_level: Callable[[], int | None] = _C.maybe_current_level
any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
autocast_disabled: Callable[[], contextlib.AbstractContextManager[None]] = torch._C._DisableAutocast  # type: ignore[assignment]
modes_disabled: Callable[[], contextlib.AbstractContextManager[None]] = torch._C.DisableTorchFunction


@contextlib.contextmanager
def vmap_level(batch_size: int) -> Iterator[int]:
    """Opens a level of torch's vmap, in which random ops draw per sample."""
    level = _C._vmap_increment_nesting(batch_size, "different")
    # torch's warning about ops that it loops over asks for bug reports, which is noise to someone who never wrote vmap.
    _C._set_vmap_fallback_warning_enabled(False)
    try:
        yield level
    finally:
        _C._set_vmap_fallback_warning_enabled(True)
        _C._vmap_decrement_nesting()


def below_level(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` as if the innermost vmap level were not open."""
    layer = _C.pop_dynamic_layer_stack()
    try:
        return function(*args, **kwargs)
    finally:
        _C.push_dynamic_layer_stack(layer)


def wrap(tensor: Tensor, level: int, dim: int = 0) -> Tensor:
    """Hides axis `dim` of a physical tensor as the batch axis."""
    return _C._add_batch_dim(tensor, dim, level)  # type: ignore[no-any-return]


def unwrap(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """The physical tensor and its batch axis, which is None if all samples share the tensor."""
    return _C._unwrap_batched(tensor, level)  # type: ignore[no-any-return]


def requires_grad(tensor: Tensor) -> bool:
    """The truth, where a vmapped tensor always says False."""
    while is_batched(tensor):
        tensor = _C.get_unwrapped(tensor)
    return tensor.requires_grad


def version(tensor: Tensor) -> int:
    """A count of the writes to a tensor and its views. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def registered_tensors(module: torch.nn.Module) -> tuple[Any, Any]:
    """The tables in which a module keeps its own parameters and its own buffers."""
    return module._parameters, module._buffers


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_batch_norm(module: object) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def operator_of(function: Any) -> Any:
    """What a torch function mode is handed when `function` is called."""
    return function._opoverload if isinstance(function, torch.library.CustomOpDef) else function


def operator_namespace(function: Any) -> str | None:
    """The library of a `torch.ops` operator. `autograd.Function.apply` under vmap is a "higher_order" one."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function._qualified_op_name.partition("::")[0])
    if isinstance(function, torch._ops.OpOverload | torch._ops.HigherOrderOperator):
        return str(function.namespace)
    return None


def usual_spelling(function: Any, name: str) -> Any:
    """The Python function for a `torch.ops.aten` operator, which is how exported models call it. Else `function`."""
    if operator_namespace(function) != "aten":
        return function
    return getattr(torch._C._nn, name, None) or getattr(torch._C._VariableFunctions, name, function)


def _aten_overloads(name: str) -> list[Any]:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


def draws_random_numbers(name: str) -> bool:
    """Whether the ATen operator of this name uses a generator."""
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in _aten_overloads(name))


@functools.cache
def has_autocast_policy(name: str, device_type: str) -> bool:
    """Whether autocast casts the arguments of the ATen operator of this name."""
    key = f"Autocast{device_type.upper()}"
    return hasattr(torch._C.DispatchKey, key) and any(
        torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
        for op in _aten_overloads(name)
    )


def body_of(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """One of torch's Python functions without its hand-over to modes, so that a mode sees the ops inside it."""
    if not isinstance(function, types.FunctionType) or "handle_torch_function" not in function.__code__.co_names:
        return None
    never = {f"has_torch_function{kind}": lambda *args: False for kind in ("", "_unary", "_variadic")}
    namespace = function.__globals__ | never
    body = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body
