"""A layer of your own, written in Triton, on psg's "rule" route. It uses psg's public names alone.

The layer is Swish with a learned slope for each channel: y = x * sigmoid(slope * x).
Without a GPU the kernels run in Triton's interpreter.
"""

import os
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import

import triton
import triton.language as tl
from torch import Tensor, nn

import psg

BLOCK = 128


@triton.jit
def swish_kernel(x_ptr: Any, slope_ptr: Any, y_ptr: Any, dydx_ptr: Any, size: Any, C: Any, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < size)
    slope = tl.load(slope_ptr + at % C)
    gate = tl.sigmoid(slope * x)
    tl.store(y_ptr + at, x * gate, at < size)
    tl.store(dydx_ptr + at, gate + slope * x * gate * (1 - gate), at < size)


@triton.jit
def slope_grad_kernel(
    x_ptr: Any, slope_ptr: Any, grad_ptr: Any, out_ptr: Any, T: tl.constexpr, C: Any, BLOCK: tl.constexpr
) -> None:
    """One program sums over one sample's T tokens, for a block of channels."""
    sample, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < C
    slope = tl.load(slope_ptr + channels, inside)
    total = tl.zeros([BLOCK], tl.float32)
    for token in range(T):
        at = (sample * T + token) * C + channels
        x = tl.load(x_ptr + at, inside)
        gate = tl.sigmoid(slope * x)
        total += tl.load(grad_ptr + at, inside) * x * x * gate * (1 - gate)
    tl.store(out_ptr + sample * C + channels, total, inside)


def launch_swish(x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """y and its derivative in x."""
    x = x.contiguous()
    y, dydx = torch.empty_like(x), torch.empty_like(x)
    swish_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, slope.contiguous(), y, dydx, x.numel(), len(slope), BLOCK)
    return y, dydx


def launch_slope_grad(grad: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """From [B, ..., C] to each sample's gradient of the slope, [B, C]."""
    out = x.new_empty(len(x), len(slope))
    grid = len(x), triton.cdiv(len(slope), BLOCK)
    tokens = x[0].numel() // len(slope)
    slope_grad_kernel[grid](x.contiguous(), slope.contiguous(), grad.contiguous(), out, tokens, len(slope), BLOCK)
    return out


# Step 1: a raw kernel has no graph, so give it a backward. This is all that plain training needs.
@psg.custom_vjp
def differentiable_swish(x: Tensor, slope: Tensor) -> Tensor:
    return launch_swish(x, slope)[0]


def swish_fwd(x: Tensor, slope: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    y, dydx = launch_swish(x, slope)
    return y, (x, slope, dydx)


def swish_bwd(residuals: tuple[Tensor, ...], grad: Tensor) -> tuple[Tensor, Tensor]:
    x, slope, dydx = residuals
    return grad * dydx, launch_slope_grad(grad[None], x[None], slope)[0]


differentiable_swish.def_vjp(swish_fwd, swish_bwd)


# Step 2: a batch rule. It launches once for all samples, and yields each sample's gradient of the slope.
@psg.custom_vmap
def swish(x: Tensor, slope: Tensor) -> Tensor:
    return differentiable_swish(x, slope)


@swish.def_vmap
def swish_rule(info: Any, in_dims: tuple[int | None, ...], x: Tensor, slope: Tensor) -> Any:
    if in_dims[1] is None:  # frozen, or not differentiated for each sample
        return swish(x, slope), 0
    shared = psg.shared_weight(slope)
    if shared is None or in_dims[0] is None:
        return NotImplemented  # psg runs the function itself, here in a loop
    y = swish(x, shared)
    return psg.attach_factors(y, (slope,), lambda grad, x: (launch_slope_grad(grad, x, shared),), x), 0


class Swish(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.rand(channels) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return swish(x, self.slope)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    first, layer, last = nn.Linear(6, 20), Swish(20), nn.Linear(20, 1)
    model = nn.Sequential(first, layer, last).to(device)
    x, y = torch.randn(8, 5, 6, device=device), torch.randn(8, 5, 1, device=device)

    print(psg.explain(model, (x, y), nn.MSELoss()))
    grads = psg.per_sample_grads(model, (x, y), nn.MSELoss())

    for i in range(len(x)):  # the same layer in plain torch, one sample at a time
        hidden = first(x[i])
        loss = nn.functional.mse_loss(last(hidden * torch.sigmoid(layer.slope * hidden)), y[i])
        for name, expected in zip(grads, torch.autograd.grad(loss, list(model.parameters())), strict=True):
            torch.testing.assert_close(grads[name][i], expected)
    print("The per-sample gradients equal the loop's.")


if __name__ == "__main__":
    main()
