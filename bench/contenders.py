"""The ways to get gradients that are compared.

`JOBS[job][name](workload)` does all one-time set-up and returns a step, or None where the contender does not apply.
A step returns `{name: Tensor[B, *shape]}` or the clipped sum (the plain step: the summed gradients) and keeps no
reference to it, so dropping the result frees it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

import psg
from bench import adaptations
from bench.workloads import Batch, Grads, Workload

Step = Callable[[], Grads]

PLAIN = "plain"
PSG = "psg"
PER_SAMPLE, CLIPPED = "per_sample_grads", "clipped_grads"
MAX_GRAD_NORM = 1.0


def plain_step(workload: Workload) -> Step:
    parameters = workload.parameters

    def step() -> Grads:
        loss = workload.loss_fn(workload.model, workload.batch)
        return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))

    return step


def psg_step(workload: Workload) -> Step:
    return lambda: psg.per_sample_grads(workload.model, workload.batch, workload.loss_fn)


def psg_clipped_step(workload: Workload) -> Step:
    arguments = workload.model, workload.batch, workload.loss_fn
    return lambda: psg.clipped_grads(*arguments, max_grad_norm=MAX_GRAD_NORM).grads


def opacus_step(workload: Workload) -> Step:
    from opacus import GradSampleModule

    adapted, parameters = adaptations.for_opacus(workload)
    # A summed loss spares Opacus a rescaling at every layer. Strict mode would refuse BERT's constant buffers.
    wrapped = GradSampleModule(adapted.model, loss_reduction="sum", strict=False)

    def step() -> Grads:
        adapted.loss_fn(wrapped, adapted.batch).backward()
        grads = {name: p.grad_sample for name, p in parameters.items()}  # type: ignore[attr-defined]
        wrapped.zero_grad(set_to_none=True)
        return grads

    return step


def psg_vmap_step(workload: Workload) -> Step:
    return _functional_step(workload, psg)


def torch_func_step(workload: Workload) -> Step:
    return _functional_step(workload, torch.func)


def _functional_step(workload: Workload, library: Any) -> Step:
    parameters = {name: p.detach() for name, p in workload.parameters.items()}
    samples = {key: tensor.unsqueeze(1) for key, tensor in workload.batch.items()}

    def loss(parameters: dict[str, Tensor], sample: Batch) -> Tensor:
        def model(*args: Any, **kwargs: Any) -> Any:
            return functional_call(workload.model, parameters, args, kwargs)

        return workload.loss_fn(model, sample)

    per_sample_grads = library.vmap(library.grad(loss), in_dims=(None, 0))
    return lambda: per_sample_grads(parameters, samples)


def adapted_torch_func_step(workload: Workload) -> Step | None:
    adapted = adaptations.for_torch_func(workload)
    return None if adapted is None else torch_func_step(adapted)


CONTENDERS: dict[str, Callable[[Workload], Step | None]] = {
    PLAIN: plain_step,
    PSG: psg_step,
    "psg.vmap(grad)": psg_vmap_step,
    "Opacus": opacus_step,
    "torch.func": torch_func_step,
    "torch.func adapted": adapted_torch_func_step,
}
JOBS: dict[str, dict[str, Callable[[Workload], Step | None]]] = {
    PER_SAMPLE: CONTENDERS,
    CLIPPED: {PLAIN: plain_step, PSG: psg_clipped_step},
}
