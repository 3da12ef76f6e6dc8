"""The node that follows an op with shared weights. It is the identity, and its backward hands over their factors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psg.transforms import torch_internals

# Takes the output's gradient with the saved tensors, or None if there is no gradient. Returns those of the leaves.
Handler = Callable[[Any], Sequence[Tensor | None]]


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: tuple[Handler, Sequence[Any], Sequence[str | None]], output: Tensor, *leaves: Tensor | None
    ) -> Tensor:
        """Only `output` and the leaves are inputs in autograd's eyes. The leaves keep the node on the backward path."""
        ctx.handler, saved, ctx.names = plan
        ctx.is_derivative = True
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        # Autograd forbids in-place ops on an input that is returned as it is, but not on an alias.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, grad, *ctx.handler(None if grad is None else (grad, *ctx.saved_tensors))


tap: Callable[..., Tensor] = _Tap.apply
bare_tap: Callable[..., Tensor] = torch_internals.bare_apply(_Tap)


def tapped_by(node: Any) -> list[str]:
    """The parameters for which a node of the graph yields factors."""
    return [name for name in node.names if name is not None] if torch_internals.function_of(node) is _Tap else []


class Volatile:
    """Memory that may change while a sink still holds a factor, so that no factor may point to it."""

    def __init__(self, *, everything: bool = False) -> None:
        self.everything = everything
        self.addresses: set[int] = set()

    def copied_from(self, operands: Sequence[Any]) -> Sequence[Any]:
        """`operands`, with copies of those that are in it."""
        if not (self.everything or self.addresses):
            return operands
        return [
            t.clone() if t is not None and (self.everything or torch_internals.address(t) in self.addresses) else t
            for t in operands
        ]
