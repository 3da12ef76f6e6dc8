"""The peers that intercept layers: torch's ExpandedWeights, and Opacus in hooks and in ghost mode."""

from collections import Counter
from typing import Any

from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

from bench import adaptations
from bench.contenders import common
from bench.names import CLIPPED, DP_STEP, NORMS
from bench.workloads import Step, Workload


def expanded_weights_step(workload: Workload, job: str) -> Step:
    adapted, parameters, restore = adaptations.for_expanded_weights(workload)
    model = call_for_per_sample_grads(adapted.model, batch_size=workload.batch_size, loss_reduction="sum")

    def step() -> Any:
        adapted.loss_fn(model, adapted.batch).backward()
        grads = {name: restore(name, vars(p).pop("grad_sample")) for name, p in parameters.items()}
        return common.reduce(grads, job)

    return step


def opacus_step(workload: Workload, job: str) -> Step:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    adapted, parameters = adaptations.for_opacus(workload.copied(own_weights=job == DP_STEP))
    # A summed loss spares Opacus a rescaling at every layer. Strict mode would refuse constant buffers, as BERT's.
    wrapped = GradSampleModule(adapted.model, loss_reduction="sum", strict=False)
    optimizer = _private(DPOptimizer, parameters, workload)

    def step() -> Any:
        adapted.loss_fn(wrapped, adapted.batch).backward()
        result: Any
        if job == DP_STEP:
            optimizer.step()
            result = common.end_step(optimizer.original_optimizer, parameters)
        elif job == CLIPPED:
            optimizer.clip_and_accumulate()
            result = {name: vars(p)["summed_grad"] for name, p in parameters.items()}
        else:
            result = common.reduce({name: vars(p)["grad_sample"] for name, p in parameters.items()}, job)
        optimizer.zero_grad(set_to_none=True)
        return result

    return step


def ghost_step(workload: Workload, job: str) -> Step:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    adapted, parameters = adaptations.for_opacus(workload.copied(own_weights=job == DP_STEP))
    wrapped = GradSampleModuleFastGradientClipping(
        adapted.model, loss_reduction="sum", strict=False, max_grad_norm=common.MAX_GRAD_NORM
    )
    # Opacus supports tied weights only under fast gradient clipping, which a layer takes if it has no norm sampler.
    tied = _kinds_with_tied_weights(adapted.model)
    wrapped.NORM_SAMPLERS = {kind: sampler for kind, sampler in wrapped.NORM_SAMPLERS.items() if kind not in tied}
    optimizer = _private(DPOptimizerFastGradientClipping, parameters, workload)

    def step() -> Any:
        losses = adapted.losses_fn(wrapped, adapted.batch)
        if job == NORMS:  # the first of ghost mode's two backward passes
            losses.sum().backward()
            result = wrapped.get_norm_sample()
        else:
            DPTensorFastGradientClipping(wrapped, optimizer, losses, loss_reduction="sum").backward()
            if job == CLIPPED:
                result = {name: p.grad for name, p in parameters.items()}
            else:
                optimizer.step()
                result = common.end_step(optimizer.original_optimizer, parameters)
        optimizer.zero_grad(set_to_none=True)
        return result

    return step


def _private(optimizer_class: Any, parameters: dict[str, nn.Parameter], workload: Workload) -> Any:
    return optimizer_class(
        common.make_optimizer(parameters),
        noise_multiplier=common.NOISE_MULTIPLIER,
        max_grad_norm=common.MAX_GRAD_NORM,
        expected_batch_size=workload.batch_size,
    )


def _kinds_with_tied_weights(model: nn.Module) -> set[type]:
    held = [(type(module), p) for module in model.modules() for p in module.parameters(False) if p.requires_grad]
    uses = Counter(id(p) for _, p in held)
    return {kind for kind, p in held if uses[id(p)] > 1}
