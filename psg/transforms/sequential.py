"""`sequential_vmap`: a `custom_vmap` whose rule is the loop."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from psg.transforms import hooked, torch_internals, trees
from psg.transforms.custom_vmap import BatchedCall, CustomVmap
from psg.transforms.fence import SharedWriteError
from psg.transforms.registry import Rule

_P = ParamSpec("_P")
_R = TypeVar("_R")


def sequential_vmap(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, which under vmap runs on one sample after another while the code around it stays batched.

    >>> import psg, torch
    >>> count = psg.sequential_vmap(lambda x: torch.tensor(len(x.unique())))
    >>> psg.vmap(count)(torch.tensor([[1, 1, 2], [1, 2, 3]]))
    tensor([2, 3])
    """
    return hooked.decorated(f, _Sequential(f), "def_vmap")  # type: ignore[no-any-return]


def loop(info: Any, in_dims: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for the rule in messages, and takes any call."""


class _Sequential(CustomVmap):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, builtin=True)
        self.def_vmap(loop)

    def _closed_over(self, rule: Rule) -> list[Tensor]:
        return trees.hidden_tensors(self.function, 2, parameters=True)

    def _below(self, rule: Rule, call: BatchedCall) -> Any:
        from psg.transforms.mapping import Mapping  # which runs this module's callers

        addresses, aliased = set(map(torch_internals.address, call.physical)), set()

        def one(*args: Any) -> Any:
            output = self(args, call.rest)
            aliased.update(addresses.intersection(map(torch_internals.address, trees.split(output)[0])))
            return output

        args, name = call.parts.fill(call.physical), f"sequential_vmap({self.name})"
        try:
            output, out_dims = Mapping(one, args, call.in_dims(), call.info.randomness, name=name).loop()
        except SharedWriteError:
            if call.level is None:
                raise
            call.level.stop(f"{name} writes to a tensor that is not batched")  # which may be each sample's own
        if call.level and aliased:
            sources = (tensor for tensor in call.physical if torch_internals.address(tensor) in aliased)
            call.level.copies.watch(*sources, *trees.split(output)[0])
        return output, out_dims
