"""Convolutions, plain and transposed, over 1 to 3 axes. Modules pad for the other padding modes before they call."""

import operator
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from psg.factors import ChannelSum, Patches
from psg.rules._common import autocast_input
from psg.rules._layers import register_layer, with_options
from psg.transforms.registry import Applied

_Ints = tuple[int, ...]


def _register(op: Callable[..., Tensor], transposed_op: Callable[..., Tensor], axes: int) -> None:
    @register_layer(op, weights=(1, 2), bias_trailing=axes)
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Applied | None:
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return _convolve(op, axes, input, weight, bias, options)

    @register_layer(transposed_op, weights=(1, 2), bias_trailing=axes)
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Applied | None:
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options["output_padding"] = output_padding
        return _convolve(transposed_op, axes, input, weight, bias, options)


_register(F.conv1d, F.conv_transpose1d, 1)
_register(F.conv2d, F.conv_transpose2d, 2)
_register(F.conv3d, F.conv_transpose3d, 3)


def _convolve(
    op: Callable[..., Tensor], axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]
) -> Applied | None:
    if x.ndim - axes not in (2, 3):
        return None
    lead = x.shape[: -axes - 1]
    x = autocast_input(x)
    output = op(x.flatten(0, len(lead) - 1), weight, bias, **options).unflatten(0, lead)
    kernel = tuple(weight.shape[2:])
    return output, with_options(_factors, "output_padding" in options, kernel, *_geometry(kernel, options)), (x,)


def _factors(
    transposed: bool,
    kernel: _Ints,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    groups: int,
    grad: Tensor,
    x: Tensor | None,
) -> tuple[Patches | None, ChannelSum]:
    if grad.ndim == len(kernel) + 2:  # a sample may come without an axis N of its own
        grad, x = grad[:, None], None if x is None else x[:, None]
    if x is None:
        return None, ChannelSum(grad, 2)
    small, large = (x, grad) if transposed else (grad, x)
    patches = Patches(small, large, kernel, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return patches, ChannelSum(grad, 2)


def _geometry(kernel: _Ints, options: dict[str, Any]) -> tuple[_Ints, _Ints, _Ints, int]:
    def per_axis(value: Any) -> _Ints:
        values = tuple(map(operator.index, value if isinstance(value, (list, tuple)) else [value]))
        return values * len(kernel) if len(values) == 1 else values

    dilation, padding = per_axis(options["dilation"]), options["padding"]
    if isinstance(padding, str):
        # Where "same" needs an odd number of zeros, torch puts the extra one after the data.
        padding = [d * (k - 1) // 2 if padding == "same" else 0 for k, d in zip(kernel, dilation, strict=True)]
    return per_axis(options["stride"]), per_axis(padding), dilation, operator.index(options["groups"])
