"""A product of an activation and a weight, with axes named as in `einsum`, run as one matrix product."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from psg.factors import Outer, Patches
from psg.transforms.weights import attach_factors

Labels = tuple[Hashable, ...]


class Equation(NamedTuple):
    left: Labels
    right: Labels
    output: Labels
    contiguous: bool = True  # or else the output lies in memory as einsum's does: the left operand's axes first


class Plan(NamedTuple):
    """How to get to and from [B * T, K] @ [K, F]. The axes of the activation and of the output count B."""

    summed: tuple[int, ...]  # the activation's axes that are added up beforehand
    input_order: tuple[int, ...] | None  # None stands for no change, here and below
    weight_order: tuple[int, ...] | None
    sizes: tuple[int, int, int]  # T, K and F
    product_shape: tuple[int, ...]  # T and F taken apart
    memory_order: tuple[int, ...] | None
    output_order: tuple[int, ...] | None
    is_matrix: bool  # the weight is [K, F] or, if `transposed`, [F, K], with either side perhaps in several axes
    transposed: bool


@functools.lru_cache(maxsize=1024)
def plan_of(equation: Equation, weight_first: bool, x_shape: tuple[int, ...], w_shape: tuple[int, ...]) -> Plan | None:
    """The plan for one sample's shapes. None if they do not fit, or if the product is no single matrix product."""
    x_labels, w_labels = equation[1::-1] if weight_first else equation[:2]
    x_sizes, w_sizes = dict(zip(x_labels, x_shape, strict=False)), dict(zip(w_labels, w_shape, strict=False))
    output = equation.output
    if not (len(x_sizes) == len(x_labels) == len(x_shape) and len(w_sizes) == len(w_labels) == len(w_shape)):
        return None
    if 0 in x_shape or 0 in w_shape or len(set(output) & {*x_labels, *w_labels}) != len(output):
        return None
    # An axis of size 1 only broadcasts, so it belongs to neither side of the matrix.
    long = [label for label in w_labels if w_sizes[label] > 1]
    inner = [label for label in long if label not in output and x_sizes.get(label) == w_sizes[label]]
    free = [label for label in long if label in output and x_sizes.get(label, 1) == 1]
    if len(inner) + len(free) < len(long):
        return None
    tokens = [label for label in output if label not in free]
    kept = [label for label in (*tokens, *inner) if label in x_sizes]
    others = [label for label in x_labels if label not in kept]
    token_shape, free_shape = [x_sizes.get(label, 1) for label in tokens], [w_sizes[label] for label in free]
    memory: Sequence[Hashable] = output
    if not equation.contiguous:
        memory = sorted(output, key=lambda label: (label in free) != weight_first)
    return Plan(
        summed=tuple(x_labels.index(label) + 1 for label in others if x_sizes[label] > 1),
        input_order=_order((None, *x_labels), (None, *kept, *others)),
        weight_order=_order(w_labels, (*inner, *free, *(label for label in w_labels if label not in long))),
        sizes=(math.prod(token_shape), math.prod(w_sizes[label] for label in inner), math.prod(free_shape)),
        product_shape=(*token_shape, *free_shape),
        memory_order=_order((None, *tokens, *free), (None, *memory)),
        output_order=_order((None, *memory), (None, *output)),
        is_matrix=long in (inner + free, free + inner),
        transposed=long != inner + free,
    )


def _order(labels: Labels, wanted: Labels) -> tuple[int, ...] | None:
    return None if labels == wanted else tuple(map(labels.index, wanted))


def _permuted(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    return tensor if order is None else tensor.permute(order)


def contract(plan: Plan, x: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """The product of `x` [B, ...] with `value`, the shared value of `weight` in the dtype of `x`."""
    size, (tokens, inner, free), shape = len(x), plan.sizes, value.shape
    x = x.sum(plan.summed, keepdim=True) if plan.summed else x
    x = _permuted(x, plan.input_order).reshape(size * tokens, inner)

    def factors(grad: Tensor, x: Tensor) -> tuple[Any]:
        return (_factor(plan, x.view(size, tokens, inner), grad.reshape(size, tokens, free), shape),)

    output = attach_factors(x @ _permuted(value, plan.weight_order).reshape(inner, free), (weight,), factors, x)
    output = output.view(size, *plan.product_shape)
    if plan.memory_order:
        output = output.permute(plan.memory_order).contiguous()
    return _permuted(output, plan.output_order)


def _factor(plan: Plan, x: Tensor, grad: Tensor, shape: tuple[int, ...]) -> Any:
    """The gradients of a weight of `shape`, from `x` [B, T, K] and `grad` [B, T, F]."""
    left, right = (grad, x) if plan.transposed else (x, grad)
    if plan.is_matrix and 1 < len(shape) <= 5:
        if shape[0] != left.shape[2] and 1 in (left.shape[2], right.shape[2]):
            left, right = right, left  # a vector is as good a row as a column
        if shape[0] == left.shape[2] and len(shape) == 2:
            return Outer(left, right)
        if shape[0] == left.shape[2]:
            # As for a convolution whose kernel covers its whole input.
            ones, zeros = [1] * len(kernel := shape[2:]), [0] * len(kernel)
            left, right = left.unflatten(2, (-1, *ones)), right.unflatten(2, shape[1:])
            return Patches(left, right, kernel, stride=kernel, padding=zeros, dilation=ones)
    if plan.is_matrix:
        return (left.mT @ right).view(len(x), *shape)
    order = plan.weight_order or range(len(shape))
    dense = (x.mT @ grad).view(len(x), *(shape[axis] for axis in order))
    return dense.movedim(tuple(range(1, dense.ndim)), tuple(axis + 1 for axis in order))
