"""Convolutions, plain and transposed, over 1 to 3 axes. Modules pad for the other padding modes before they call."""

import operator
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from psg.factors import ChannelSum, Patches
from psg.rules._common import Dims, autocast_input, batched, common_weights, differs, with_own_bias
from psg.transforms.registry import VmapInfo, register_vmap
from psg.transforms.weights import attach_factors


def _register(op: Callable[..., Tensor], transposed_op: Callable[..., Tensor], axes: int) -> None:
    @register_vmap(op)
    def conv(
        info: VmapInfo,
        in_dims: Dims,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return _convolve(op, axes, info, in_dims, input, weight, bias, options)

    @register_vmap(transposed_op)
    def conv_transpose(
        info: VmapInfo,
        in_dims: Dims,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options["output_padding"] = output_padding
        return _convolve(transposed_op, axes, info, in_dims, input, weight, bias, options)


_register(F.conv1d, F.conv_transpose1d, 1)
_register(F.conv2d, F.conv_transpose2d, 2)
_register(F.conv3d, F.conv_transpose3d, 3)


def _convolve(
    op: Callable[..., Tensor],
    axes: int,
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: dict[str, Any],
) -> Any:
    if bias is not None and differs(in_dims[2], bias):
        dims = *in_dims[:2], None, *in_dims[3:]
        return with_own_bias(_convolve(op, axes, info, dims, input, weight, None, options), bias, axes)
    x = batched(info, in_dims[0], input)
    weights = common_weights(in_dims[1:3], weight, bias)
    if weights is None or x.ndim - axes not in (2, 3) or any(dim is not None for dim in in_dims[3:]):
        return NotImplemented
    # A sample may come without an axis N of its own.
    lead = x.shape[: -axes - 1]
    rows = (info.batch_size, lead[1] if len(lead) == 2 else 1)
    x = autocast_input(x).flatten(0, len(lead) - 1)
    kernel = weights.values[0].shape[2:]

    def factors(grad: Tensor, x: Tensor | None) -> tuple[Patches | None, ChannelSum]:
        grad = grad.unflatten(0, rows)
        if x is None:
            return None, ChannelSum(grad, 2)
        x = x.unflatten(0, rows)
        small, large = (x, grad) if "output_padding" in options else (grad, x)  # transposing swaps their roles
        return Patches(small, large, kernel, **_geometry(kernel, options)), ChannelSum(grad, 2)

    output = op(x, *weights.values, **options)
    output = attach_factors(output, weights.trainable, factors, None if in_dims[1] is None else x)
    return output.unflatten(0, lead), 0


def _geometry(kernel: tuple[int, ...], options: dict[str, Any]) -> dict[str, Any]:
    def per_axis(value: Any) -> tuple[int, ...]:
        values = tuple(map(operator.index, value if isinstance(value, list | tuple) else [value]))
        return values * len(kernel) if len(values) == 1 else values

    dilation, padding = per_axis(options["dilation"]), options["padding"]
    if isinstance(padding, str):
        # Where "same" needs an odd number of zeros, torch puts the extra one after the data.
        padding = [d * (k - 1) // 2 if padding == "same" else 0 for k, d in zip(kernel, dilation, strict=True)]
    groups = operator.index(options["groups"])
    return {"stride": per_axis(options["stride"]), "padding": per_axis(padding), "dilation": dilation, "groups": groups}
