"""A parameter's per-sample stand-in, and how a rule hands over its gradient as a factor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psg._errors import PsgTypeError, PsgValueError

_OWNER = "_psg_owner"


class Owner:
    """Links a stand-in to its parameter and to the pass that collects its factors."""

    __slots__ = ("deliver", "name", "owes_factor", "rule", "value")

    def __init__(self, name: str, value: Tensor, deliver: Callable[[str, Any, str], None]) -> None:
        self.name, self.value, self.deliver = name, value, deliver
        self.rule = ""  # the op whose rule has the stand-in now
        self.owes_factor = False  # that rule took the shared value and has attached no factor yet


def stand_in(owner: Owner, batch_size: int) -> Tensor:
    """A leaf [B, *shape] of stride 0, whose ordinary gradient is the parameter's per-sample gradient."""
    leaf = owner.value.expand(batch_size, *owner.value.shape).requires_grad_()
    setattr(leaf, _OWNER, owner)
    return leaf


def owner_of(value: object) -> Owner | None:
    return getattr(value, _OWNER, None)


def shared_weight(weight: Tensor | None) -> Tensor | None:
    """In a rule: the one value that all samples share, if `weight` is an expanded trainable parameter, or else None.

    The value has the parameter's own shape and is cut off from autograd. A rule that takes it must supply the
    parameter's gradient with `attach_factors`.
    """
    owner = owner_of(weight)
    if owner is None or owner.value.is_complex():
        return None
    owner.owes_factor = True
    return owner.value


def attach_factors(
    output: Tensor, weights: Sequence[Tensor | None], factors: Callable[..., Sequence[Any]], *saved: Tensor | None
) -> Tensor:
    """In a rule: returns `output`, set up to yield the per-sample gradients of `weights` in the backward pass.

    `weights` are the rule's arguments for which `shared_weight` gave a value; None entries are skipped.
    `factors(grad_output, *saved)` returns one item for each entry: a factor from `psg.factors`, a tensor
    [B, *shape], or None for zero. Pass the tensors that it needs as `saved`, so that autograd notices if one is
    overwritten and frees them when they have served.
    """
    if isinstance(weights, Tensor) or not isinstance(output, Tensor):
        raise PsgTypeError("attach_factors takes one output tensor, then a tuple of weights")
    owners = [owner_of(weight) for weight in weights]
    for weight, owner in zip(weights, owners, strict=True):
        if owner is not None:
            owner.owes_factor = False
        elif weight is not None:
            raise PsgValueError("attach_factors got a weight for which shared_weight gives None; pass None for it")
    if not any(owners):
        return output
    # Only `output` and the weights are inputs in autograd's eyes: the weights keep this node on the backward path.
    return _Tap.apply((factors, saved, [(owner, owner and owner.rule) for owner in owners]), output, *weights)  # type: ignore[no-any-return]


class _Tap(torch.autograd.Function):
    """The identity. Its backward delivers factors at once, so that none outlives its layer's backward."""

    @staticmethod
    def forward(ctx: Any, plan: Any, output: Tensor, *weights: Tensor | None) -> Tensor:
        ctx.factors, saved, ctx.owners = plan
        ctx.shapes = [None if weight is None else weight.shape for weight in weights]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        # Autograd forbids in-place ops on an input that is returned as it is, but not on an alias.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is not None:
            factors = ctx.factors(grad, *ctx.saved_tensors)
            if not isinstance(factors, list | tuple) or len(factors) != len(ctx.owners):
                rule = next(rule for owner, rule in ctx.owners if owner)
                raise PsgValueError(f"the rule for {rule} must yield a tuple of {len(ctx.owners)}, one for each weight")
            for (owner, rule), shape, factor in zip(ctx.owners, ctx.shapes, factors, strict=True):
                if owner is None or factor is None:
                    continue
                if (found := getattr(factor, "shape", None)) != shape:
                    raise PsgValueError(
                        f"the rule for {rule} yielded a factor of shape {found and list(found)} for {owner.name}, "
                        f"whose per-sample gradient has shape {list(shape)}"
                    )
                owner.deliver(owner.name, factor, rule)
        return (None, grad, *[None] * len(ctx.owners))
