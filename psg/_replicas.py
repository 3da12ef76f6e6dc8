"""Keeps DistributedDataParallel from talking to other ranks while psg runs the model."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def without_collectives(
    loss: Callable[[Any], Tensor], modules: Iterable[nn.Module], kinds: Iterable[type]
) -> Callable[[Any], Tensor]:
    """`loss`, with each wrapper calling its module directly.

    The wrapper's forward broadcasts buffers. Ranks run different numbers of passes, so one would wait for ever. A
    forward of the user's own may do more than that, and stays.
    """
    if not any(issubclass(kind, DistributedDataParallel) for kind in kinds):
        return loss
    found = [module for module in modules if isinstance(module, DistributedDataParallel)]
    wrappers = [m for m in found if type(m).forward is DistributedDataParallel.forward and "forward" not in vars(m)]
    if not wrappers:
        return loss

    def local(sample: Any) -> Tensor:
        for wrapper in wrappers:
            vars(wrapper)["forward"] = wrapper.module
        try:
            return loss(sample)
        finally:
            for wrapper in wrappers:
                vars(wrapper).pop("forward", None)

    return local
