"""The fallback ladder: runs every sample of a job on the fastest rung that gives the loop's answer."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from psg._errors import PsgError, PsgRuntimeError, is_out_of_memory, summary
from psg.transforms import torch_internals
from psg.transforms.advance import Advance
from psg.transforms.guard import Guard
from psg.transforms.job import Job, Sink, Use
from psg.transforms.passes import Outcome, single_pass, vmapped_pass
from psg.transforms.signals import Groups, Stop
from psg.transforms.state import ModelState
from psg.transforms.unwatched import modes_kept_out

# Each split repeats the forward pass up to that point, so beyond these limits the loop is quicker.
_MAX_SPLITS = 3
_MIN_GROUP_SIZE = 4


class Ladder:
    """One call's run. Afterwards `uses` says how each gradient was found, and `loops` why any sample was looped."""

    def __init__(self, job: Job, sink: Sink) -> None:
        self.job, self.sink = job, sink
        self.uses: dict[Use, None] = {}
        self.loops: dict[str, None] = {}
        self.differentiable = False  # some sample's loss had a graph
        self._advance = Advance()

    def run(self) -> None:
        """Feeds the sink, and leaves the model as it was."""
        if torch_internals.current_level() is not None:
            raise PsgRuntimeError(
                "per-sample gradients cannot be taken inside vmap, grad or another function transform"
            )
        size = self.job.samples.size
        step = self.job.chunk_size or max(1, size)
        modules = dict(self.job.model.named_modules())
        with torch.inference_mode(False), torch.enable_grad(), _eager(), modes_kept_out(modules.values()):
            self._state = ModelState(modules)
            try:
                reason = _obstacle(self.job)
                for start in range(0, size, step):
                    rows = range(start, min(start + step, size))
                    # A chunk that needs the loop speaks for the rest, which then do not fail first.
                    reason = self._loop(rows, reason) if reason else self._vmap(rows, 0)
                if self.loops and self._advance.changes:
                    self._try_decoy()
            except BaseException:
                self._state.take_changes(thorough=True)
                raise

    def advance_state(self) -> None:
        """Makes the changes to the model that do not depend on samples, once."""
        self._advance.apply()

    def _vmap(self, rows: Sequence[int], splits: int) -> str | None:
        groups: Groups = ()
        try:
            self._record(vmapped_pass(self.job, self._state, rows, self.sink))
            return None
        except Stop as stop:
            reason, groups = stop.reason, stop.groups
        except Exception as error:
            if isinstance(error, PsgError) or is_out_of_memory(error):
                raise
            # If the fault is in the user's code, the loop meets it again and it surfaces as itself.
            reason = f"the loss fails under vmap ({summary(error)})"
        self._state.take_changes(thorough=not groups)
        if not groups or splits == _MAX_SPLITS or len(groups) > max(_MIN_GROUP_SIZE, len(rows) // _MIN_GROUP_SIZE):
            return self._loop(rows, reason)
        for group in groups:
            self._vmap([rows[position] for position in group], splits + 1)
        return None

    def _loop(self, rows: Sequence[int], reason: str) -> str:
        self.loops[reason] = None
        for row in rows:
            self._record(single_pass(self.job, self._state, row, self.sink, reason))
        return reason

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


def _overrides_ops(kind: type) -> bool:
    return any(
        getattr(kind, name) is not getattr(nn.Parameter, name) for name in ("__torch_function__", "__torch_dispatch__")
    )


@contextlib.contextmanager
def _eager() -> Iterator[Any]:
    """Runs `torch.compile`d code uncompiled, where the modes can see its ops."""
    # Nothing is compiled unless the compiler is loaded, and loading it takes seconds.
    with torch.compiler.set_stance("force_eager") if torch_internals.compiler_loaded() else contextlib.nullcontext():
        yield
