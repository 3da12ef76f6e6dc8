"""The rung that runs one op on each sample in turn, and leaves the rest of the pass vmapped."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from psg.transforms import torch_internals
from psg.transforms.ops import Function, Op, map_tensors
from psg.transforms.signals import Stop

# By op name: whether PyTorch's batch rule is wrong for a call. It gets the call's arguments as one sample sees them.
BROKEN: dict[str, Callable[..., bool]] = {}


def each_sample(arguments: Any, level: int, batch_size: int) -> Iterator[Any]:
    """`arguments` with plain tensors, for one sample after another. Call it below the vmap level."""
    rows: dict[int, Any] = {}

    def split(tensor: Tensor) -> None:
        physical, dim = torch_internals.unwrap(tensor, level)
        rows[id(tensor)] = [tensor] * batch_size if dim is None else physical.unbind(dim)

    map_tensors(split, arguments)
    for position in range(batch_size):
        yield map_tensors(lambda tensor: rows[id(tensor)][position], arguments)  # noqa: B023  (used at once)


def loop_op(func: Function, op: Op, args: Any, kwargs: dict[str, Any], level: int, batch_size: int) -> Any:
    """The op's vmapped result. The op must not return a view. Call it below the vmap level."""
    if kwargs.get("out") is not None or (op.writes and not torch_internals.is_batched(args[0])):
        raise Stop(f"{op.name} writes sample data into a tensor that all samples share")
    samples = each_sample((args, kwargs), level, batch_size)
    if op.writes:
        results = []
        for (target, *rest), named in samples:
            results.append(target.clone())  # autograd allows no writes to the views that unbind returns
            func(results[-1], *rest, **named)
        physical, dim = torch_internals.unwrap(args[0], level)
        physical.copy_(torch.stack(results, dim or 0))
        return None if op.name == "__setitem__" else args[0]
    results = [func(*positional, **named) for positional, named in samples]
    if isinstance(results[0], Tensor):
        return torch_internals.wrap(torch.stack(results), level)
    return type(results[0])([torch_internals.wrap(torch.stack(part), level) for part in zip(*results, strict=True)])
