"""Check each contender against a plain loop over samples, so that only right answers are timed."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from bench.contenders import CLIPPED, JOBS, MAX_GRAD_NORM, PER_SAMPLE, PLAIN, Step, plain_step
from bench.workloads import Grads, Workload

CHECKED_SAMPLES = 4
TOLERANCE = 1e-3
# Rounding can put a ReLU's input on the other side of zero in a batched call, which moves that sample's gradient by
# percents. That is rare, so one checked sample may be this far off.
KINK_TOLERANCE = 0.1
# In a sum such samples are diluted.
SUM_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Failure:
    status: Literal["raises", "wrong"]
    reason: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        first_line = str(error).strip().partition("\n")[0]
        return cls("raises", f"{type(error).__name__}: {first_line}")


def checked_steps(workload: Workload, job: str = PER_SAMPLE) -> tuple[dict[str, Step], dict[str, Failure]]:
    """Run every contender once. Return the steps of those that are right, and what happened to the others."""
    if job == CLIPPED:
        find = partial(find_mismatch_in_sum, expected=loop_clipped_sum(workload))
    else:
        find = partial(find_mismatch, expected=loop_grads(workload), batch_size=workload.batch_size)
    steps = {PLAIN: plain_step(workload)}
    steps[PLAIN]()
    failures = {}
    for name, prepare in JOBS[job].items():
        if name == PLAIN:
            continue
        try:
            step = prepare(workload)
            if step is None:
                continue
            mismatch = find(step())
        except Exception as error:
            failures[name] = Failure.of(error)
            continue
        if mismatch:
            failures[name] = Failure("wrong", mismatch)
        else:
            steps[name] = step
    return steps, failures


def loop_grads(workload: Workload) -> dict[int, Grads]:
    """The gradients of a few samples, from the first to the last, each from a pass of its own."""
    indices = torch.linspace(0, workload.batch_size - 1, CHECKED_SAMPLES).round().long().unique().tolist()
    return {i: plain_step(replace(workload, batch=workload.samples(i, i + 1)))() for i in indices}


def loop_clipped_sum(workload: Workload) -> Grads:
    total = {name: torch.zeros_like(p) for name, p in workload.parameters.items()}
    for i in range(workload.batch_size):
        grads = plain_step(replace(workload, batch=workload.samples(i, i + 1)))()
        norm = sum(grad.square().sum().item() for grad in grads.values()) ** 0.5
        for name, grad in grads.items():
            total[name].add_(grad, alpha=MAX_GRAD_NORM / max(norm, MAX_GRAD_NORM))
    return total


def find_mismatch_in_sum(total: Grads, expected: Grads) -> str | None:
    error, name = _worst_error({name: value[None] for name, value in total.items()}, 0, expected)
    return f"the sum for {name} has a relative error of {error:.2g}" if error > SUM_TOLERANCE else None


def find_mismatch(grads: Grads, expected: dict[int, Grads], batch_size: int) -> str | None:
    """Say how `grads` differs from the loop's answer, or return None if it agrees."""
    for name, reference in next(iter(expected.values())).items():
        if not isinstance(grads.get(name), torch.Tensor):
            return f"no gradient for {name}"
        if grads[name].shape != (batch_size, *reference.shape):
            return f"{name} has shape {tuple(grads[name].shape)}, not {(batch_size, *reference.shape)}"

    errors = sorted(((*_worst_error(grads, i, sample), i) for i, sample in expected.items()), reverse=True)
    for rank, (error, name, i) in enumerate(errors):
        if error > (KINK_TOLERANCE if rank == 0 and len(errors) > 1 else TOLERANCE):
            return f"{name} of sample {i} has a relative error of {error:.2g}"
    return None


def _worst_error(grads: Grads, index: int, sample: Grads) -> tuple[float, str]:
    # Some gradients are zero but for rounding (the bias of attention's keys), so their own size is no scale.
    floor = 1e-3 * max(reference.norm().item() for reference in sample.values())
    errors = {name: (grads[name][index] - ref).norm() / (ref.norm() + floor) for name, ref in sample.items()}
    return max((error.nan_to_num(nan=torch.inf, posinf=torch.inf).item(), name) for name, error in errors.items())
