"""Whether two forms of one sample, such as with and without padding, give a model the same gradient."""

import contextlib
import dataclasses
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from psg import _call
from psg._batch import Batch
from psg._explain import explain
from psg._loss import LossFn
from psg._reference import MARGIN, NUDGES, Reference
from psg._repeatable import Notebook
from psg.transforms.job import Job
from psg.transforms.state import same_tensor
from psg_kernels._blocks import wide

# Another shape takes other kernels, whose long sums lose other terms, and no nudge shows that. Over GPT-2's vocabulary
# it moves a gradient by 1.5e-4 in fp32.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 3e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Comparison:
    """Takes batches of one, on the host. Dropout and the like are switched off."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def _gradient(self, sample: Any, nudge: random.Random | None = None, rewind: bool = True) -> list[Tensor]:
        reference = self._reference
        reference.job = dataclasses.replace(reference.job, samples=Batch(sample, reference.job.device))
        if rewind:
            reference.snapshot.rewind(reference.snapshot.start)
        # A NaN makes psg drop the sample, so all such gradients are alike.
        found = list(reference.gradients(0, nudge).values())
        return found if math.isfinite(_norm(found)) else [torch.zeros_like(part) for part in found]

    def _buffers(self) -> dict[str, Tensor]:
        """Copies of those that are saved with the model."""
        model = self._reference.job.model
        saved = model.state_dict(keep_vars=True)
        return {name: buffer.detach().clone() for name, buffer in model.named_buffers() if name in saved}

    def between(self, sample: Any, other: Any) -> tuple[float, str | None]:
        """How far apart the gradients are, and the name of a buffer that the two passes leave differently.

        The gap is relative to the larger gradient, and zero if rounding explains it.
        """
        first, before = self._gradient(sample), self._buffers()
        second, after = self._gradient(other), self._buffers()
        same = (name for name in before.keys() & after.keys() if same_tensor(before[name], after[name]))
        buffer = min((before.keys() | after.keys()) - set(same), default=None)
        gap, size = _distance(first, second), max(_norm(first), _norm(second))
        del second
        if gap <= _TOLERANCES[self._reference.precision] * size:
            return 0.0, buffer
        nudged = (self._gradient(sample, random.Random(trial)) for trial in range(NUDGES))
        return 0.0 if any(gap <= MARGIN * _distance(first, again) for again in nudged) else gap / size, buffer

    def remembers(self, sample: Any, other: Any) -> bool:
        """Whether a pass with `other` changes the gradient of `sample`, by way of state outside the model."""
        first = self._gradient(sample)
        self._gradient(other)
        return _distance(first, self._gradient(sample)) > _TOLERANCES[self._reference.precision] * _norm(first)

    def is_random(self, sample: Any) -> bool:
        """Whether other random numbers give another gradient, even so."""
        first = self._gradient(sample)
        limit = _TOLERANCES[self._reference.precision] * _norm(first)
        return any(_distance(first, self._gradient(sample, rewind=False)) > limit for _ in range(2))


@contextlib.contextmanager
def comparing(
    model: nn.Module, sample: Any, loss_fn: LossFn | None, device: torch.device, fixed_rows: dict[str, int]
) -> Iterator[Comparison]:
    """Leaves the model and the generators as they were. `fixed_rows` are those of parameters that stay zero."""
    with torch.inference_mode(False), torch.enable_grad():
        job = _call.prepare(model, Batch(sample, device), loss_fn, None)
        with _zeros_filled(job, fixed_rows), Reference(job, frozen=False) as reference, contextlib.ExitStack() as stack:
            with Notebook().in_use():
                explain(model, job.samples, loss_fn)  # what psg refuses must not run in plain autograd first
            # Autocast's rounding would hide small differences, but some models cannot do without it.
            stack.enter_context(torch.autocast(device.type, enabled=False))
            try:
                reference.survey()
            except (RuntimeError, ValueError):
                stack.close()
                reference.survey()
            yield Comparison(reference)


@contextlib.contextmanager
def _zeros_filled(job: Job, fixed_rows: dict[str, int]) -> Iterator[None]:
    """A bias or a head that starts at zero can hide a difference, but only until the first step."""
    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        for name, parameter in job.parameters.items():
            if parameter.layout is not torch.strided:
                continue
            zeros = (values := parameter.detach()) == 0
            if name in fixed_rows:
                zeros[fixed_rows[name]] = False
            if count := int(zeros.sum()):
                stack.callback(parameter.data.copy_, values.clone())
                parameter.data[zeros] = 0.02 * torch.randn(count, generator=generator, device="cpu").to(values)
        yield


def _norm(parts: Any) -> float:
    norms = [torch.linalg.vector_norm(part.to(wide(part.dtype))).cpu().double() for part in parts]
    return float(torch.stack(norms).norm())


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return _norm(a - b for a, b in zip(first, second, strict=True))
