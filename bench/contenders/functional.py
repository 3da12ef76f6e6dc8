"""`vmap(grad(loss))`, with torch.func's transforms and with psg's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

import psg
from bench import adaptations
from bench.contenders.common import reduce
from bench.names import PER_SAMPLE
from bench.workloads import Batch, Grads, Step, Workload


def step(workload: Workload, job: str) -> Step:
    return partial(_function(workload, job, torch.func), *_arguments(workload))


def psg_vmap_step(workload: Workload) -> Step:
    return partial(_function(workload, PER_SAMPLE, psg), *_arguments(workload))


def adapted_step(workload: Workload, job: str) -> Step:
    return step(adaptations.for_vmap(workload), job)


def compiled_step(workload: Workload, job: str) -> Step:
    """The norms and the clipping are in the graph too. It compiles at its first call."""
    workload = adaptations.for_vmap(workload)
    # Every workload runs the same function, so their graphs would count against one limit of recompilations.
    torch.compiler.reset()
    # Without fullgraph, a break inside vmap would make all of it run eagerly, under the name of the compiler.
    compiled = torch.compile(_function(workload, job, torch.func), fullgraph=True, dynamic=False)
    return partial(compiled, *_arguments(workload))


def _arguments(workload: Workload) -> tuple[Grads, Batch]:
    parameters = {name: p.detach() for name, p in workload.parameters.items()}
    return parameters, {key: tensor.unsqueeze(1) for key, tensor in workload.batch.items()}


def _function(workload: Workload, job: str, library: Any) -> Callable[[Grads, Batch], Any]:
    def loss(parameters: Grads, sample: Batch) -> Tensor:
        def model(*args: Any, **kwargs: Any) -> Any:
            return functional_call(workload.model, parameters, args, kwargs)

        return workload.loss_fn(model, sample)

    per_sample_grads = library.vmap(library.grad(loss), in_dims=(None, 0))
    return lambda parameters, samples: reduce(per_sample_grads(parameters, samples), job)
