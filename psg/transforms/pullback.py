"""Gradients of a function. Under psg's vmap they come from one ordinary backward pass over the physical tensors.

Each differentiated argument gets a copy for every sample, as a view. The samples' losses then depend on separate
inputs, so the gradient of their sum holds each sample's own, and no backward formula runs under vmap.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psg._errors import PsgRuntimeError
from psg.transforms import graphs, torch_internals, trees
from psg.transforms.levels import Level, below, open_levels, to_front, with_stand_ins
from psg.transforms.weights import Collection, Owner, stand_in

_SPENT = "_psg_spent"


Grads = Sequence[Tensor | None]


class Gradients(NamedTuple):
    grads: list[Tensor]
    aux: Any


def differentiate(
    function: Callable[..., tuple[Grads, Any]],
    primals: Sequence[Tensor],
    cotangents: Grads | None = None,
    collection: Collection | None = None,
) -> Gradients:
    """The vector-Jacobian product of `function(*primals)`, which returns its outputs and any tree.

    None stands for zero among outputs and cotangents. With no cotangents there is one output, a scalar. With a
    `collection`, rules may yield factors for the primals that all samples share.
    """
    levels = open_levels()
    if len(levels) != (torch_internals.current_level() or 0) or torch_internals.forward_mode_active():
        return _by_torch_func(function, primals, cotangents)
    outer_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        primals = with_stand_ins(primals)
        with below(1):
            starts = [_start(primal, levels, outer_graph, collection, place) for place, primal in enumerate(primals)]
            versions = list(map(torch_internals.version, starts))
        with _inside_grad(levels):
            outputs, aux = function(*(_hide(start, levels) for start in starts))
            pairs = with_stand_ins(_pairs(outputs, cotangents))
        extras, parts = trees.split(aux)
        with below(1):
            if versions != list(map(torch_internals.version, starts)):
                raise PsgRuntimeError("the function writes to an argument that is differentiated. Clone it first.")
            ends = [_spread(output, levels) for output, _ in pairs]
            seeds = [_spread(seed, levels) for _, seed in pairs] if cotangents else list(map(torch.ones_like, ends))
            grads, keep_graph = _backward(ends, seeds, starts, extras, outer_graph, collection)
        grads = [_hide(grad, levels) for grad in grads]
    return Gradients(grads, aux if keep_graph else parts.fill(tensor.detach() for tensor in extras))


def pull_back(function: Callable[..., Grads], primals: Sequence[Tensor], cotangents: Grads) -> list[Tensor]:
    return differentiate(lambda *inputs: (function(*inputs), None), primals, cotangents).grads


def _pairs(outputs: Grads, cotangents: Grads | None) -> list[tuple[Any, Any]]:
    if not cotangents:
        return [(output, None) for output in outputs]
    return [(a, b) for a, b in zip(outputs, cotangents, strict=True) if a is not None and b is not None]


def _by_torch_func(
    function: Callable[..., tuple[Grads, Any]], primals: Sequence[Tensor], cotangents: Grads | None
) -> Gradients:
    kept = []

    def scalar(inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        outputs, aux = function(*inputs)
        terms = [a if b is None else (a * b.conj()).sum().real for a, b in _pairs(outputs, cotangents)]
        extras, parts = trees.split(aux)
        kept.append(parts)
        return sum(terms[1:], terms[0]) if terms else torch.zeros(()), extras

    grads, extras = torch.func.grad(scalar, has_aux=True)(list(with_stand_ins(primals)))
    return Gradients(grads, kept[0].fill(extras))


@contextlib.contextmanager
def _inside_grad(levels: list[Level]) -> Iterator[None]:
    for level in levels:
        level.differentiating += 1
    try:
        yield
    finally:
        for level in levels:
            level.differentiating -= 1


def _spread(tensor: Tensor, levels: Sequence[Level]) -> Tensor:
    """The physical tensor, with one leading axis for each level. Call it below them all."""
    if not levels:
        return tensor
    inner, dim = torch_internals.unwrap(tensor, levels[-1].number)
    levels[-1].widened |= dim is None
    return to_front(_spread(inner, levels[:-1]), dim, levels[-1].info.batch_size, len(levels) - 1)


def _hide(tensor: Tensor, levels: Sequence[Level]) -> Tensor:
    for level in levels:
        tensor = torch_internals.wrap(tensor, level.number)
    return tensor


def _start(primal: Tensor, levels: list[Level], outer_graph: bool, collection: Collection | None, place: int) -> Tensor:
    """A tensor of its own in the graph, so that other uses of `primal` do not count towards its gradient."""
    physical = _spread(primal, levels)
    if outer_graph and physical.requires_grad:
        start = physical.view_as(physical) if physical.layout is torch.strided else physical.clone()
    else:
        start = (physical.clone() if physical.is_inference() else physical).detach().requires_grad_()
    if collection and len(levels) == 1 and not levels[0].varies(primal) and not primal.is_inference():
        stand_in(start, Owner(f"differentiated tensor {place}", primal.detach(), None, collection))
    return start


def _backward(
    ends: list[Tensor],
    seeds: list[Tensor],
    starts: list[Tensor],
    extras: list[Tensor],
    outer_graph: bool,
    collection: Collection | None,
) -> tuple[list[Tensor], bool]:
    """The gradients, and whether the results belong to a graph around this call."""
    leaves = [start for start in starts if start.is_leaf]
    keep_graph = unsure = False
    if outer_graph:
        keep_graph, unsure = (True, False) if len(leaves) < len(starts) else _reach([*ends, *seeds, *extras], leaves)
    found: Grads = [None] * len(starts)
    if starts and (live := [(end, seed) for end, seed in zip(ends, seeds, strict=True) if end.requires_grad]):
        outputs, cotangents = zip(*live, strict=True)
        with collection.backward_pass() if collection else contextlib.nullcontext():
            create_graph = keep_graph or unsure
            found = torch.autograd.grad(outputs, starts, cotangents, create_graph=create_graph, allow_unused=True)
    grads = [torch.zeros_like(start) if grad is None else grad for grad, start in zip(found, starts, strict=True)]
    grads = [
        grad.to_dense() if start.layout is torch.strided else grad for grad, start in zip(grads, starts, strict=True)
    ]
    if unsure and not keep_graph and not (keep_graph := _reach(grads, leaves)[0]):
        grads = [grad.detach() for grad in grads]
    for leaf in leaves:
        setattr(leaf, _SPENT, True)
    return grads, keep_graph


def _reach(tensors: list[Tensor], leaves: list[Tensor]) -> tuple[bool, bool]:
    """Whether the tensors' graph has a leaf other than these, and else whether it has a backward of the user's."""
    own, unsure = set(map(id, leaves)), False
    views = [view for tensor in tensors for view in graphs.graph_views(tensor).values()]
    for edge in graphs.walk(map(graphs.edge_of, views)):
        if not graphs.is_leaf(edge):
            unsure = unsure or graphs.runs_users_code(edge)
        elif id(edge[0].variable) not in own and not hasattr(edge[0].variable, _SPENT):
            return True, False
    return False, unsure
