"""Plain autograd: a step on the whole batch, and a loop over its samples."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from bench.contenders.common import clip_factors, end_step, make_optimizer
from bench.names import CLIPPED, NORMS, PER_SAMPLE
from bench.workloads import Batch, Grads, Step, Workload


def plain_step(workload: Workload) -> Step:
    return partial(_grads, workload, workload.parameters, workload.batch)


def training_step(workload: Workload) -> Step:
    workload = workload.copied(own_weights=True)
    parameters = workload.parameters
    optimizer = make_optimizer(parameters)

    def step() -> Grads:
        (workload.loss_fn(workload.model, workload.batch) / workload.batch_size).backward()
        optimizer.step()
        return end_step(optimizer, parameters)

    return step


def sample_grads(workload: Workload) -> Iterator[Grads]:
    parameters = workload.parameters
    return (_grads(workload, parameters, workload.samples(i, i + 1)) for i in range(workload.batch_size))


def loop_step(workload: Workload, job: str) -> Step:
    """Only per-sample gradients are stored. Nothing waits for the device."""
    return partial({PER_SAMPLE: _stacked, NORMS: _norms, CLIPPED: _clipped_sum}[job], workload)


def _grads(workload: Workload, parameters: dict[str, nn.Parameter], batch: Batch) -> Grads:
    loss = workload.loss_fn(workload.model, batch)
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


def _stacked(workload: Workload) -> Grads:
    stacked = {name: p.new_empty(workload.batch_size, *p.shape) for name, p in workload.parameters.items()}
    for i, grads in enumerate(sample_grads(workload)):
        torch._foreach_copy_([rows[i] for rows in stacked.values()], list(grads.values()))
    return stacked


def _norms(workload: Workload) -> Tensor:
    return torch.stack([nn.utils.get_total_norm(grads.values(), foreach=True) for grads in sample_grads(workload)])


def _clipped_sum(workload: Workload) -> Grads:
    totals = {name: torch.zeros_like(p) for name, p in workload.parameters.items()}
    for grads in sample_grads(workload):
        factor = clip_factors(nn.utils.get_total_norm(grads.values(), foreach=True))
        for name, grad in grads.items():
            totals[name].addcmul_(grad, factor)
    return totals
