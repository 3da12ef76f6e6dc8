"""The two ways to run samples forward and backward: many under vmap, or one alone."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psg._errors import PsgRuntimeError
from psg.transforms import torch_internals
from psg.transforms.advance import holds_data, is_activation
from psg.transforms.batching import vmapped
from psg.transforms.fresh import Fresh
from psg.transforms.guard import Guard
from psg.transforms.job import Job, Sink, Use
from psg.transforms.registry import VmapInfo
from psg.transforms.signals import Stop
from psg.transforms.state import Changes, ModelState
from psg.transforms.weights import EXPOSED, StandIns


class Outcome(NamedTuple):
    uses: list[Use]
    changes: Changes
    differentiable: bool


def vmapped_pass(job: Job, state: ModelState, fresh: Fresh, rows: Sequence[int], sink: Sink) -> Outcome:
    """Runs the forward pass under vmap, then ordinary autograd on the physical tensors."""
    uses: list[Use] = []
    completed: set[str] = set()

    def deliver(name: str, term: Any, op: str, route: str = "rule") -> None:
        if name in completed:
            raise Stop(f"{name} takes part in a second backward pass")
        uses.append(Use(name, route, op))
        sink.add(name, term)

    def on_gradient(name: str, dense: Tensor | None) -> None:
        # Autograd gets here after every use of the stand-in. If it brings nothing, rules have delivered it all.
        if dense is None:
            completed.add(name)
            sink.complete(name)

    stale = list(EXPOSED.values())
    parameters = StandIns(job.parameters, len(rows), deliver)
    losses, exposed, foreign = _forward(job, state, fresh, rows, parameters)
    stand_ins = parameters.made
    sink.begin(rows)
    if losses.requires_grad:
        parameters.volatile.update(state.addresses_to_restore(thorough=foreign))
        if sink.eager:
            counts = Counter(name for name, _ in stand_ins)
            for name, leaf in stand_ins:
                if counts[name] == 1:
                    leaf.register_hook(functools.partial(on_gradient, name))
        inputs = [*job.parameters.values(), *stale, *(leaf for _, leaf in stand_ins)]
        with Guard(state) if foreign else contextlib.nullcontext():
            grads = list(torch_internals.watched_grad(losses, inputs, torch.ones_like(losses), allow_unused=True))
        # The stand-ins should have taken every gradient. One that reaches a real parameter is a sum over samples.
        for name, grad in zip(job.parameters, grads, strict=False):
            if grad is not None:
                raise Stop(f"{name} is used where psg cannot see it, for example in TorchScript")
        if any(grad is not None for grad in grads[len(job.parameters) : len(inputs) - len(stand_ins)]):
            raise PsgRuntimeError(
                "the loss uses a tensor that an earlier pass computed from a parameter and cached outside the model's "
                "attributes. Its gradient would be lost. Compute it in every forward pass."
            )
        for name, _ in reversed(stand_ins):
            if (grad := grads.pop()) is not None:
                deliver(name, grad, "", "vmap")
    changes = state.take_changes(thorough=foreign)
    for change in changes.values():
        if change.registered if is_activation(change) else exposed and holds_data(change):
            raise Stop(f"the forward pass writes a value to {change.name} that may depend on the sample")
    sink.end(losses.detach().reshape(len(rows)))
    return Outcome(uses, changes, losses.requires_grad)


def _forward(
    job: Job, state: ModelState, fresh: Fresh, rows: Sequence[int], stand_ins: StandIns
) -> tuple[Tensor, bool, bool]:
    with vmapped(VmapInfo(len(rows)), job.device, Guard(state), fresh, stand_ins) as mode:
        level = mode.number
        sample = job.samples.vmapped(rows, lambda t: mode.values.mark_fixed(torch_internals.wrap(t, level)), mode.stop)
        with mode:
            loss = job.loss(sample).reshape(())  # an op, in case the loss is itself a parameter
        losses, dim = torch_internals.unwrap(loss, level)
    return losses.expand(len(rows)) if dim is None else losses, mode.exposed, mode.foreign


def single_pass(job: Job, state: ModelState, row: int, sink: Sink, reason: str) -> Outcome:
    """Runs one sample as the contract spells it."""
    sample = job.samples.one(row)
    with Guard(state):
        loss = job.loss(sample)
    uses = []
    sink.begin(range(row, row + 1))
    if loss.requires_grad:
        with Guard(state):
            grads = torch_internals.watched_grad(loss, list(job.parameters.values()), allow_unused=True)
        for name, grad in zip(job.parameters, grads, strict=True):
            if grad is not None:
                uses.append(Use(name, "loop", reason))
                sink.add(name, grad.detach().to_dense()[None])
    sink.end(loss.detach().reshape(1))
    return Outcome(uses, state.take_changes(thorough=True), loss.requires_grad)
