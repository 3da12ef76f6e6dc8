"""Keeps a `custom_vjp`'s residuals, which were computed with no graph, so that second derivatives flow through them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psg.transforms import backward, graphs, torch_internals, trees

Rerun = Callable[[Sequence[Tensor]], Any]


def keep(
    residuals: Any, tensors: list[Tensor], detached: list[Tensor], forward: Rerun, attached: Rerun
) -> tuple[list[Tensor], Rerun]:
    """The tensors to save, and a function that makes the residuals from them.

    `tensors` are those of the call's arguments, and `detached` the form in which the forward rule got them. From such
    tensors, `forward` runs that rule again, and `attached` the whole call.
    """
    if trees.hidden_tensors(residuals):
        return tensors, _opaque(residuals, forward)
    saved, parts = trees.split(residuals)
    originals = {id(copy): tensor for copy, tensor in zip(detached, tensors, strict=True)}
    derived = [at for at, tensor in enumerate(saved) if graphs.is_inexact(tensor) and id(tensor) not in originals]

    def derived_again(*tensors: Tensor) -> list[Tensor]:
        outputs, found = (trees.split(tree)[0] for tree in forward(tensors))
        # An output from a raw kernel has no graph, but it has the custom derivative.
        cut = {id(output): at for at, output in enumerate(outputs) if not graphs.is_differentiated(output)}
        if any(id(found[at]) in cut for at in derived):
            custom = trees.split(attached(tensors))[0]
            found = [custom[cut[id(tensor)]] if id(tensor) in cut else tensor for tensor in found]
        return [found[at] for at in derived]

    linked = dict(zip(derived, backward.recomputed(derived_again, tensors, [saved[at] for at in derived]), strict=True))
    return [linked.get(at, originals.get(id(tensor), tensor)) for at, tensor in enumerate(saved)], parts.fill


def _opaque(residuals: Any, forward: Rerun) -> Rerun:
    """Tensors inside an object can be neither batched nor given a graph. Where that is needed, the rule runs again."""
    if torch_internals.current_level() is not None:
        return lambda tensors: forward(tensors)[1]
    return lambda tensors: forward(tensors)[1] if torch.is_grad_enabled() else residuals
