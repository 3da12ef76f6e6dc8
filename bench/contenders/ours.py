"""psg, which gets each model as it is."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.data import TensorDataset

import psg
from bench.contenders import common
from bench.names import NORMS, PER_SAMPLE
from bench.workloads import Grads, Step, Workload


def step(workload: Workload, job: str, backend: str) -> Step:
    arguments = workload.model, workload.batch, workload.loss_fn
    if job == PER_SAMPLE:
        return lambda: psg.per_sample_grads(*arguments, backend=backend)
    if job == NORMS:
        return lambda: psg.grad_norms(*arguments, backend=backend)
    return lambda: psg.clipped_grads(*arguments, max_grad_norm=common.MAX_GRAD_NORM, backend=backend).grads


def dp_step(workload: Workload) -> Step:
    """The dataset is the batch, so every Poisson draw takes all of it. Drawing and gathering it are on the clock."""
    workload = workload.copied(own_weights=True)
    parameters = workload.parameters
    optimizer = common.make_optimizer(parameters)

    def loss_fn(model: Callable, sample: Sequence[Tensor]) -> Tensor:
        return workload.loss_fn(model, dict(zip(workload.batch, sample, strict=True)))

    dp = psg.dp.DPSGD(
        workload.model,
        optimizer,
        TensorDataset(*workload.batch.values()),
        loss_fn,
        batch_size=workload.batch_size,
        max_grad_norm=common.MAX_GRAD_NORM,
        noise_multiplier=common.NOISE_MULTIPLIER,
        delta=1e-9,
        steps=10**9,
    )
    batches = dp.batches()

    def step() -> Grads:
        dp.step(next(batches))
        return common.end_step(optimizer, parameters)

    return step
