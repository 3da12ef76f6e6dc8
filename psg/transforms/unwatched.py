"""Modules that compute something else whenever a torch function mode is active. The loop runs them with none."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from psg.transforms import torch_internals
from psg.transforms.signals import Stop

# By module type: `condition(module, *args, **kwargs)` says whether a mode may change this call's result.
MODE_SHY: dict[type[nn.Module], Callable[..., bool]] = {}


@contextlib.contextmanager
def modes_kept_out(modules: Collection[nn.Module], kinds: Collection[type]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for shy, condition in MODE_SHY.items():
            for module in modules if any(issubclass(kind, shy) for kind in kinds) else ():
                if isinstance(module, shy):
                    _hook(module, condition, stack)
        yield


def _hook(module: nn.Module, condition: Callable[..., bool], stack: contextlib.ExitStack) -> None:
    pause = stack.enter_context(contextlib.ExitStack())

    def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if condition(module, *args, **kwargs):
            if torch_internals.current_level() is not None:
                raise Stop(f"{type(module).__name__} takes a native path that vmap cannot follow")
            pause.enter_context(torch_internals.modes_disabled())

    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(lambda *_: pause.close(), prepend=True, always_call=True))
