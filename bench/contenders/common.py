"""The settings of all contenders, and the norms, clipping and noise that a tool without its own gets."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from bench.names import NORMS, PER_SAMPLE
from bench.workloads import Grads, Step, Workload

MAX_GRAD_NORM = 1.0
# Noise costs the same whatever its size. This much is drawn and added, but lets the step that is timed be checked.
NOISE_MULTIPLIER = 1e-9


def make_optimizer(parameters: Mapping[str, nn.Parameter]) -> torch.optim.SGD:
    # At this rate the weights stay where they are, and so does the work of a step.
    return torch.optim.SGD(parameters.values(), lr=1e-8, momentum=0.9)


def end_step(optimizer: torch.optim.SGD, parameters: Mapping[str, nn.Parameter]) -> Grads:
    """Free the gradients, and return a DP step's result."""
    optimizer.zero_grad()
    return {name: optimizer.state[p]["momentum_buffer"] for name, p in parameters.items()}


def noisy_step(workload: Workload, clipped_sum: Callable[[Workload], Step]) -> Step:
    workload = workload.copied(own_weights=True)
    parameters, clip = workload.parameters, clipped_sum(workload)
    optimizer = make_optimizer(parameters)

    def step() -> Grads:
        totals = clip()
        sums = [totals.pop(name) for name in parameters]
        noise = [torch.randn_like(total) for total in sums]
        torch._foreach_add_(sums, noise, alpha=NOISE_MULTIPLIER * MAX_GRAD_NORM)
        del noise
        torch._foreach_div_(sums, workload.batch_size)
        for parameter, mean in zip(parameters.values(), sums, strict=True):
            parameter.grad = mean
        optimizer.step()
        return end_step(optimizer, parameters)

    return step


def reduce(grads: Grads, job: str) -> Grads | Tensor:
    """A job's result from per-sample gradients, which are read at most twice and never copied."""
    if job == PER_SAMPLE:
        return grads
    parts = [torch.linalg.vector_norm(grad, dim=tuple(range(1, grad.ndim))) for grad in grads.values()]
    norms = torch.linalg.vector_norm(torch.stack(parts), dim=0)
    if job == NORMS:
        return norms
    factors = clip_factors(norms)
    return {name: _weighted_sum(factors, grad) for name, grad in grads.items()}


def clip_factors(norms: Tensor) -> Tensor:
    return (MAX_GRAD_NORM / norms).clamp(max=1)


def _weighted_sum(factors: Tensor, grad: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # the compiler can fuse this form with what makes the gradients
        return (grad * factors.view(-1, *[1] * (grad.ndim - 1))).sum(0)
    # vmap returns many gradients transposed. In the order of their strides they flatten without a copy.
    order = sorted(range(1, grad.ndim), key=grad.stride, reverse=True)
    total = torch.tensordot(factors.to(grad.dtype), grad.permute(0, *order), dims=1)
    return total.permute([order.index(axis) for axis in range(1, grad.ndim)])
