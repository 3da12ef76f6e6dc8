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
from psg._reference import MARGIN, NUDGES, TOLERANCES, Reference
from psg._repeatable import Notebook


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

    def gap(self, sample: Any, other: Any) -> float:
        """How far apart the gradients are, relative to the larger. Zero if rounding explains it."""
        first, second = self._gradient(sample), self._gradient(other)
        gap, size = _distance(first, second), max(_norm(first), _norm(second))
        del second
        if gap <= TOLERANCES[self._reference.precision] * size:
            return 0.0
        nudged = (self._gradient(sample, random.Random(trial)) for trial in range(NUDGES))
        return 0.0 if any(gap <= MARGIN * _distance(first, again) for again in nudged) else gap / size

    def is_random(self, sample: Any) -> bool:
        """Whether other random numbers give another gradient, even so."""
        first = self._gradient(sample)
        limit = TOLERANCES[self._reference.precision] * _norm(first)
        return any(_distance(first, self._gradient(sample, rewind=False)) > limit for _ in range(2))


@contextlib.contextmanager
def comparing(model: nn.Module, sample: Any, loss_fn: LossFn | None, device: torch.device) -> Iterator[Comparison]:
    """Leaves the model and the generators as they were."""
    with torch.inference_mode(False), torch.enable_grad():
        job = _call.prepare(model, Batch(sample, device), loss_fn, None)
        with Reference(job, frozen=False) as reference, contextlib.ExitStack() as stack:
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


def _norm(parts: Any) -> float:
    wide = (part.to(torch.promote_types(part.dtype, torch.float32)) for part in parts)
    return float(torch.stack([torch.linalg.vector_norm(part).cpu().double() for part in wide]).norm())


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return _norm(a - b for a, b in zip(first, second, strict=True))
