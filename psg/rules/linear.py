"""Linear layers: `F.linear`, and the `addmm` of GPT-2's layers, whose weight is stored transposed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from psg.factors import ChannelSum, Outer
from psg.rules._common import Dims, autocast_input, batched, common_weights, differs, with_own_bias
from psg.transforms.registry import VmapInfo, register_vmap
from psg.transforms.weights import attach_factors


@register_vmap(F.linear)
def linear(info: VmapInfo, in_dims: Dims, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _linear(info, in_dims, input, weight, bias, transposed=False)


@register_vmap(torch.addmm)
@register_vmap(Tensor.addmm)
def addmm(info: VmapInfo, in_dims: Dims, input: Tensor, mat1: Tensor, mat2: Tensor, *scales: Any, **named: Any) -> Any:
    if scales or any(scale != 1 for scale in named.values()) or mat1.ndim - (in_dims[1] is not None) != 2:
        return NotImplemented
    return _linear(info, (in_dims[1], in_dims[2], in_dims[0]), mat1, mat2, input, transposed=True)


def _linear(
    info: VmapInfo, in_dims: Dims, input: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool
) -> Any:
    if bias is not None and differs(in_dims[2], bias):
        return with_own_bias(_linear(info, (*in_dims[:2], None), input, weight, None, transposed=transposed), bias)
    x = batched(info, in_dims[0], input)
    weights = common_weights(in_dims[1:], weight, bias)
    if weights is None or x.ndim < 2 or x.layout is not torch.strided or weights.values[0].ndim != 2:
        return NotImplemented
    w, b = weights.values
    w = w.T if transposed else w
    if b is not None and b.shape != w.shape[:1]:
        return NotImplemented
    x = autocast_input(x)

    def factors(grad: Tensor, x: Tensor | None) -> tuple[Outer | None, ChannelSum]:
        return None if x is None else Outer(x, grad) if transposed else Outer(grad, x), ChannelSum(grad)

    return attach_factors(F.linear(x, w, b), weights.trainable, factors, None if in_dims[1] is None else x), 0
