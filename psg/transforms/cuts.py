"""Finds where a `custom_vmap` rule has cut the autograd graph, so that a gradient raises and is not silently zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psg._errors import PsgRuntimeError
from psg.transforms import backward, graphs, trees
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


def links_of(function: Callable[..., Any], args: Sequence[Any], others: Sequence[Tensor]) -> Links:
    """Those of the function's own graph, for one sample, with `others` after its arguments. Empty if it cannot run."""

    def prepare(tensor: Tensor) -> Tensor:
        return tensor.requires_grad_(graphs.is_inexact(tensor)).clone()

    try:
        with torch.enable_grad(), first_sample(args, prepare) as sample:
            entries = Entries([*trees.split(sample)[0], *others])
            return entries.links(trees.split(function(*sample), graphs.is_inexact)[0])
    except Exception as error:
        if is_final(error):
            raise
        return set()


def _cut(label: str) -> str:
    return (
        f"{label} cuts the autograd graph, as a raw kernel or a detach does, so the gradient would be silently zero. "
        "Give the function a backward with psg.custom_vjp, or detach its arguments if zero is meant."
    )


def guarded(
    output: Any, inputs: Sequence[Tensor], count: int, entries: Entries, expected: Callable[[], Links], label: str
) -> Any:
    """`output`, with a node that raises where the rule lost its link to `inputs`. The first `count` are arguments."""
    outputs, parts = trees.split(output, graphs.is_inexact)
    found = entries.links(outputs)
    missing = {(at, place) for at in range(len(outputs)) for place in entries.places} - found
    to_arguments = {link for link in missing if link[1] < count}
    partial = any(place < count for _, place in found)
    if missing != to_arguments or (missing and partial):
        # The function itself may have no gradient there. One with no graph at all, or that cannot run, shows nothing.
        links = expected()
        missing = (missing & links) | (set() if partial and links else to_arguments)
    for at in {at for at, _ in missing}:
        lost = [inputs[place] for row, place in sorted(missing) if row == at]
        outputs[at] = backward.refusing(outputs[at], lost, _cut(label))
    return parts.fill(outputs)


def check_tangents(output: Any, inputs: Sequence[Tensor], label: str) -> None:
    """The same for forward mode, where there is no later moment to raise."""
    outputs = trees.split(output, graphs.is_inexact)[0]
    if outputs and any(map(graphs.has_tangent, inputs)) and not any(map(graphs.has_tangent, outputs)):
        raise PsgRuntimeError(_cut(label))


def shares_what_differs(result: tuple[Any, Any], batched: Sequence[Tensor]) -> bool:
    """Whether a rule's output with None in out_dims has a graph to `batched`. Their gradients would mix."""
    leaves, dims = trees.flatten(result[0])[0], trees.spread(result[1], result[0]) or ()
    shared = [leaf for leaf, dim in zip(leaves, dims, strict=False) if dim is None and isinstance(leaf, Tensor)]
    return bool(shared and Entries(batched).links(shared))
