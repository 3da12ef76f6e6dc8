"""Finds where a `custom_vmap` rule has cut the autograd graph, so that a gradient raises and is not silently zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psg._errors import PsgRuntimeError
from psg.transforms import backward, graphs, torch_internals, trees
from psg.transforms.graphs import Edge
from psg.transforms.hooked import first_sample
from psg.transforms.signals import is_final

Links = set[tuple[int, int]]  # an output and an input that it depends on, by their places among the tensors


class Entries:
    """Where tensors stand in their graphs before a function gets them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._edges: dict[int, dict[Edge, set[int]]] = {}
        self.places: set[int] = set()
        for place, tensor in enumerate(tensors):
            for level, view in graphs.graph_views(tensor).items():
                self._edges.setdefault(level, {}).setdefault(graphs.edge_of(view), set()).add(place)
                self.places.add(place)

    def links(self, outputs: Sequence[Tensor]) -> Links:
        found: Links = set()
        for at, output in enumerate(outputs):
            for level, view in graphs.graph_views(output).items():
                ends = self._edges.get(level, {})
                found |= {(at, place) for e in graphs.walk([graphs.edge_of(view)], ends) for place in ends.get(e, ())}
        return found


def links_of(function: Callable[..., Any], args: Sequence[Any]) -> Links:
    """Those of the function's own graph, for one sample. None are known if it cannot run."""

    def prepare(tensor: Tensor) -> Tensor:
        return tensor.requires_grad_(graphs.is_inexact(tensor)).clone()

    try:
        with torch.enable_grad(), first_sample(args, prepare) as sample:
            entries = Entries(trees.split(sample)[0])
            return entries.links(trees.split(function(*sample), graphs.is_inexact)[0])
    except Exception as error:
        if is_final(error):
            raise
        return set()


def guarded(output: Any, inputs: Sequence[Tensor], entries: Entries, expected: Callable[[], Links], label: str) -> Any:
    """`output`, with a node that raises wherever the rule lost a dependence on `inputs`."""
    outputs, parts = trees.split(output, graphs.is_inexact)
    possible = {(at, place) for at in range(len(outputs)) for place in entries.places}
    missing = possible - (found := entries.links(outputs))
    if found and missing:  # an argument may be unused, or the function itself may have no gradient for it
        missing &= expected()
    if not missing:
        return output

    def refuse(saved: Any, cotangents: Any) -> Any:
        raise PsgRuntimeError(
            f"{label} cuts the autograd graph, as a raw kernel or a detach does, so the gradient would be silently "
            "zero. Give the function a backward with psg.custom_vjp, or detach its arguments if zero is meant."
        )

    for at in {at for at, _ in missing}:
        lost = [inputs[place] for place in sorted(entries.places) if (at, place) in missing]
        with torch_internals.modes_disabled():
            zero = torch.zeros((), dtype=outputs[at].dtype, device=outputs[at].device)
        outputs[at] = outputs[at] - backward.attach([zero], lost, (), refuse, linear=True)[0]
    return parts.fill(outputs)
