"""Normalisation layers. Each rule views its input as [B, N, C, S] and its statistics as [B, N, G]."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from psg.factors import normalized
from psg.rules._common import Dims, Weights, batched, common_weights
from psg.transforms.registry import VmapInfo, register_vmap
from psg.transforms.weights import attach_factors


def _attach(
    output: Tensor, weights: Weights, x: Tensor, mean: Tensor | None, rstd: Tensor, layout: tuple[int, ...], groups: int
) -> Tensor:
    """`layout` is (B, N, C, S). The statistics have B * N * G values, or G if all samples share them."""
    shape = next((weight.shape[1:] for weight in weights.trainable if weight is not None), None)
    if shape is None:
        return output
    count = len(weights.trainable)

    def per_group(values: Tensor) -> Tensor:
        return values.reshape(groups).expand(*layout[:2], groups) if shared else values.reshape(*layout[:2], groups)

    def factors(grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor) -> Sequence[Any]:
        mean = None if mean is None else per_group(mean)
        return normalized(grad.reshape(layout), x.reshape(layout), mean, per_group(rstd), shape)[:count]

    shared = rstd.numel() == groups
    return attach_factors(output, weights.trainable, factors, x, mean, rstd)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _trailing_layout(x: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return x.shape[0], math.prod(x.shape[1 : x.ndim - len(shape)]), math.prod(shape), 1


def _channel_layout(x: Tensor) -> tuple[int, ...]:
    return *x.shape[:3], math.prod(x.shape[3:])


@register_vmap(F.layer_norm)
@register_vmap(torch.layer_norm)
def layer_norm(
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    x = batched(info, in_dims[0], input)
    weights = common_weights(in_dims[2:4], weight, bias)
    if weights is None or x.ndim <= len(normalized_shape):
        return NotImplemented
    output, mean, rstd = torch.native_layer_norm(x, normalized_shape, weights.values[0], weights.values[1], eps)
    return _attach(output, weights, x, mean, rstd, _trailing_layout(x, normalized_shape), 1), 0


@register_vmap(F.rms_norm)
@register_vmap(torch.rms_norm)
def rms_norm(
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    x = batched(info, in_dims[0], input)
    weights = common_weights(in_dims[2:3], weight)
    if weights is None or x.ndim <= len(normalized_shape) or x.is_complex():
        return NotImplemented
    output = F.rms_norm(x, list(normalized_shape), weights.values[0], eps)
    if in_dims[2] is None:
        return output, 0
    layout, dtype = _trailing_layout(x, normalized_shape), torch.promote_types(x.dtype, torch.float32)
    norms = torch.linalg.vector_norm(x.detach(), dim=tuple(range(-len(normalized_shape), 0)), dtype=dtype)
    rstd = norms.square_().div_(layout[2]).add_(torch.finfo(dtype).eps if eps is None else eps).rsqrt_()
    return _attach(output, weights, x, None, rstd, layout, 1), 0


@register_vmap(F.group_norm)
@register_vmap(torch.group_norm)
def group_norm(
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    x = batched(info, in_dims[0], input)
    weights = common_weights(in_dims[2:4], weight, bias)
    if weights is None or x.ndim < 3 or x[0].numel() <= num_groups or x.shape[2] % num_groups:
        return NotImplemented
    layout, values = _channel_layout(x), weights.values
    flat = x.flatten(0, 1)
    # The native op returns the statistics, but leaves autocast and the choice of layout to its caller.
    if not x.is_cpu and torch.is_autocast_enabled(x.device.type):
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        values = [None if value is None else value.to(flat.dtype) for value in values]
    flat = _dense(flat)
    w, b = (None if value is None else value.contiguous() for value in values)
    output, mean, rstd = torch.native_group_norm(flat, w, b, len(flat), layout[2], layout[3], num_groups, eps)
    return _attach(output.unflatten(0, layout[:2]), weights, flat, mean, rstd, layout, num_groups), 0


def _dense(x: Tensor) -> Tensor:
    """`x` in a layout that the native group norm takes: contiguous or, on a CPU, channels-last."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if x.is_cpu and layout is not None and x.is_contiguous(memory_format=layout):
        # The op also reads the strides of axes of size 1, which this sets right. A 1 x 1 image has both layouts, and as
        # channels-last it would make each later convolution copy its weight.
        return x.to(memory_format=torch.contiguous_format if x.is_contiguous() else layout)
    return x.contiguous()


def _take_contiguous_gradient(output: Tensor) -> None:
    """With one row, torch's CPU backward of batch norm can take channels-last for contiguous, and is then wrong."""
    if output.is_cpu and output.requires_grad:
        output.register_hook(lambda grad: grad if grad is None else grad.contiguous())


@register_vmap(F.instance_norm)
def instance_norm(
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    x = batched(info, in_dims[0], input)
    weights = common_weights(in_dims[3:5], weight, bias)
    if weights is None or x.ndim < 3 or in_dims[1] is not None or in_dims[2] is not None:
        return NotImplemented
    w, b = weights.values
    output = F.instance_norm(x.flatten(0, 1), running_mean, running_var, w, b, use_input_stats, momentum, eps)
    _take_contiguous_gradient(output)  # it is a batch norm of one row
    output, layout = output.unflatten(0, x.shape[:2]), _channel_layout(x)
    if in_dims[3] is None and in_dims[4] is None:
        return output, 0
    if use_input_stats or running_mean is None or running_var is None:
        var, mean = torch.var_mean(_wide(x).reshape(layout), 3, correction=0)
    else:
        var, mean = _wide(running_var), running_mean
    return _attach(output, weights, x, mean, (var + eps).rsqrt_(), layout, layout[2]), 0


@register_vmap(F.batch_norm)
def batch_norm(
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    x = batched(info, in_dims[0], input)
    weights = common_weights(in_dims[3:5], weight, bias)
    fixed = not training and in_dims[1] is None and in_dims[2] is None
    if weights is None or x.ndim < 3 or not fixed or running_mean is None or running_var is None:
        return NotImplemented
    w, b = weights.values
    flat = x.flatten(0, 1)
    one_row = len(flat) == 1 and flat.is_cpu
    output = F.batch_norm(flat.contiguous() if one_row else flat, running_mean, running_var, w, b, False, momentum, eps)
    if one_row:
        _take_contiguous_gradient(output)
    output, layout = output.unflatten(0, x.shape[:2]), _channel_layout(x)
    return _attach(output, weights, x, running_mean, (_wide(running_var) + eps).rsqrt_(), layout, layout[2]), 0
