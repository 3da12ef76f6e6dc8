"""The choice between a Triton kernel and its torch twin."""

import contextlib
import contextvars
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from psg._errors import PsgRuntimeError, PsgValueError, is_out_of_memory, summary
from psg._frames import warn
from psg.factors import _trial
from psg_kernels import _capture

_NAMES = ("auto", "triton", "torch")
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64)
_untimed = contextvars.ContextVar("untimed", default=False)


@dataclass(frozen=True)
class Kernel:
    """A torch function of `psg_kernels`, and its Triton twin of the same name."""

    reference: Callable[..., None]
    reduces: bool = False  # its tensors of one or two axes are ids, or float64 weights and squared norms
    total: bool = False  # its last output is a sum over samples, with no batch axis
    # For a trial: from its arguments, the number of rows that its ids choose among.
    rows: Callable[[Sequence[Any], Sequence[Any]], int] = lambda inputs, outputs: outputs[0].shape[1]
    ascending_ids: bool = False

    @property
    def name(self) -> str:
        return f"{self.reference.__module__.rpartition('.')[2]}.{self.reference.__name__}"

    def launch(self, *args: Any, **options: Any) -> None:
        module = importlib.import_module(f"{self.reference.__module__}_triton")
        getattr(module, self.reference.__name__)(*args, **options)

    def launch_or_explain(self, *args: Any, **options: Any) -> None:
        try:
            self.launch(*args, **options)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise PsgRuntimeError(
                f"the Triton kernel {self.name} failed ({summary(error)}). backend='torch' does without it."
            ) from error

    def layouts(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs, each with a batch axis."""
        return (*outputs[:-1], outputs[-1][None]) if self.total else outputs

    def trial(
        self,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        options: dict[str, Any],
        device: torch.device,
        **limits: int,
    ) -> _trial.Trial:
        form = _trial.Form(self.total, self.rows(inputs, outputs), self.ascending_ids)
        return _trial.Trial(self.launch, self.reference, inputs, self.layouts(outputs), options, device, form, **limits)


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        return f"Triton cannot be imported ({summary(error)}). It exists for Linux only: pip install triton"
    return None


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"  # ROCm's devices go by this name too


def triton_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if not is_gpu(device) and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        hint = " To run them in Triton's slow interpreter, start Python with TRITON_INTERPRET=1"
        return f"the kernels need a CUDA or ROCm GPU, and the device is {device}.{hint * (device.type == 'cpu')}"
    return _import_failure()


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """For runs that must repeat bit for bit: calls made inside choose kernels without timing them."""
    token = _untimed.set(True)
    try:
        yield
    finally:
        _untimed.reset(token)


class Backend:
    """One call's `backend` argument. Settings are read here, since a GPU's backward pass runs in another thread."""

    def __init__(self, name: str, device: torch.device) -> None:
        if not isinstance(name, str) or name not in _NAMES:
            raise PsgValueError(f"backend must be 'auto', 'triton' or 'torch', not {name!r}")
        if name == "triton" and (obstacle := triton_obstacle(device)):
            raise PsgRuntimeError(f"backend='triton' cannot run: {obstacle.rstrip('.')}. Or use backend='auto'.")
        if name == "auto" and (not is_gpu(device) or triton_obstacle(device)):
            name = "torch"
        self.name = name
        self._timed = not (_untimed.get() or torch.are_deterministic_algorithms_enabled())

    def run(self, kernel: Kernel, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], **options: Any) -> None:
        self.pick(kernel, inputs, outputs, options)(*inputs, *outputs, **options)

    def pick(
        self,
        kernel: Kernel,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        options: dict[str, Any],
        *,
        timed: bool = True,
    ) -> Callable[..., None]:
        """The twin for such a call. Unless `timed`, it is Triton's wherever that is right."""
        if self.name == "torch" or not self._use_triton(kernel, inputs, outputs, options, timed and self._timed):
            return kernel.reference
        return kernel.launch_or_explain

    def may_have_any(self, mask: Tensor) -> bool:
        """Whether work for the samples in `mask` must be started. Triton's kernels look at a mask on the device."""
        return self.name != "torch" or _capture.is_capturing(mask.device) or bool(mask.cpu().numpy().any())

    def _use_triton(
        self,
        kernel: Kernel,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        options: dict[str, Any],
        timed: bool,
    ) -> bool:
        tensors = [t for t in (*inputs, *kernel.layouts(outputs)) if t is not None]
        if any(t.dtype not in _TRITON_DTYPES for t in tensors if t.ndim > 2 or not kernel.reduces):
            return False
        if self.name == "triton":
            return True
        first = tensors[0]
        key = (kernel, _trial.shape_class(first.device, inputs, kernel.layouts(outputs), options))
        verdict = _verdicts.get(key)
        if verdict is None or (timed and verdict.correct and verdict.faster is None):
            if not outputs[0].numel() or _capture.is_capturing(first.device):  # a trial waits for the device
                return False
            with _trial_lock:
                verdict = _verdicts[key] = _judge(kernel, inputs, outputs, options, first.device, timed)
        # A verdict's timing may stem from an earlier call, and must not leak into a run that has to repeat.
        return verdict.correct and (not timed or bool(verdict.faster))


def _judge(
    kernel: Kernel,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    options: dict[str, Any],
    device: torch.device,
    timed: bool,
) -> "_Verdict":
    try:
        trial = kernel.trial(inputs, outputs, options, device)
        error = trial.error()
        if error <= trial.tolerance:
            if not timed:
                return _Verdict(True, None)
            triton_time, torch_time = trial.times()
            return _Verdict(True, triton_time < torch_time)
        fault = f"disagrees with its reference (relative error {error:.1e})"
    except Exception as failure:
        if is_out_of_memory(failure):
            raise
        fault = f"does not run ({summary(failure)})"
    if (kernel, device) not in _warned:
        _warned.add((kernel, device))
        warn(
            f"psg: the Triton kernel {kernel.name} {fault} on {device}, so torch takes its place for "
            "such shapes. Results stay correct. `python -m psg selftest` shows more."
        )
    return _Verdict(False, None)


@dataclass(frozen=True)
class _Verdict:
    correct: bool
    faster: bool | None  # None until it is timed


_verdicts: dict[tuple[Any, ...], _Verdict] = {}
_warned: set[tuple[Kernel, torch.device]] = set()
_trial_lock = threading.Lock()
