"""The fallback ladder for a model: runs every sample of a job on the fastest rung that gives the loop's answer."""

import functools
from collections.abc import Sequence

import torch
from torch import nn

from psg._errors import PsgRuntimeError, is_out_of_memory
from psg.transforms import torch_internals
from psg.transforms.advance import Advance
from psg.transforms.descent import Descent, eager
from psg.transforms.guard import Guard
from psg.transforms.job import Job, Sink, Use
from psg.transforms.passes import Outcome, single_pass, vmapped_pass
from psg.transforms.state import ModelState
from psg.transforms.unwatched import modes_kept_out


class Ladder(Descent):
    """One call's run. Afterwards `uses` says how each gradient was found."""

    def __init__(self, job: Job, sink: Sink) -> None:
        super().__init__()
        self.job, self.sink = job, sink
        self.uses: dict[Use, None] = {}
        self.differentiable = False  # some sample's loss had a graph
        self._advance = Advance()

    def run(self) -> None:
        """Feeds the sink, and leaves the model as it was."""
        if torch_internals.current_level() is not None:
            raise PsgRuntimeError(
                "per-sample gradients cannot be taken inside vmap, grad or another function transform"
            )
        modules = self.job.modules
        with torch.inference_mode(False), torch.enable_grad(), eager(), modes_kept_out(modules.values()):
            self._state = ModelState(modules)
            try:
                self._descend(self.job.samples.size, self.job.chunk_size, _obstacle(self.job))
                if self.loops and self._advance.changes:
                    self._try_decoy()
            except BaseException:
                self._state.take_changes(thorough=True)
                raise

    def advance_state(self) -> None:
        """Makes the changes to the model that do not depend on samples, once."""
        self._advance.apply()

    def _together(self, rows: Sequence[int]) -> None:
        self._record(vmapped_pass(self.job, self._state, self.fresh, rows, self.sink))

    def _undo(self, *, split: bool) -> None:
        self._state.take_changes(thorough=not split)

    def _singly(self, rows: Sequence[int], reason: str) -> None:
        for row in rows:
            self._record(single_pass(self.job, self._state, row, self.sink, reason))

    def _record(self, outcome: Outcome) -> None:
        self.uses.update(dict.fromkeys(outcome.uses))
        self.differentiable |= outcome.differentiable
        self._advance.agree(outcome.changes)

    def _try_decoy(self) -> None:
        """In the loop sample data looks like any value, and real samples may agree by chance. A made-up one won't."""
        try:
            sample = self.job.samples.decoy()
            with Guard(self._state):
                self.job.loss(sample)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._state.take_changes(thorough=True)
            if self.job.samples.size < 2:
                self._advance.reject_all()
        else:
            self._advance.agree(self._state.take_changes(thorough=True))


def _obstacle(job: Job) -> str | None:
    """A reason, known before any pass, for which stand-ins would not behave as the parameters do."""
    for name, parameter in job.parameters.items():
        if torch_internals.has_gradient_hooks(parameter):
            return f"{name} has a gradient hook, which must see one sample at a time"
        if parameter.layout is not torch.strided or _overrides_ops(type(parameter)):
            return f"{name} is not a plain dense tensor"
    return None


@functools.lru_cache(maxsize=64)
def _overrides_ops(kind: type) -> bool:
    return any(
        getattr(kind, name) is not getattr(nn.Parameter, name) for name in ("__torch_function__", "__torch_dispatch__")
    )
