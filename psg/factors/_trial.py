"""Checks and times a kernel against its reference, on random data laid out like a real call's."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psg._tolerances import TOLERANCES

# A trial's batch depends on the sample's size alone, so that a verdict holds for every B.
_MAX_SAMPLES = 64  # with fewer it would mostly time the host
_MAX_VALUES = 1 << 26
_TF32_TOLERANCE = 4e-3
_ROUNDS = 3
_CALLS = 3


def _precision() -> tuple[str, str]:
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]


def shape_class(
    device: torch.device, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], options: dict[str, Any]
) -> tuple[Any, ...]:
    """What calls have in common when one verdict serves them all.

    The last output counts by its exact shape. Inputs vary with sequence length and image size, so their sizes are
    rounded down to a power of two. What Triton specialises code on counts too: whether 16 divides a size or a stride.
    B does not count.
    """

    def layout(tensor: Tensor) -> tuple[Any, ...]:
        axes = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
        return tensor.dtype, *(n > 1 and (n.bit_length(), n % 16 == 0, min(s, 2), s % 16 == 0) for n, s in axes)

    layouts = (None if tensor is None else layout(tensor) for tensor in (*inputs, *outputs))
    return device, outputs[-1].shape[1:], _precision(), *layouts, *options.items()


def _span(tensor: Tensor) -> int:
    """How many values of storage one sample reaches over."""
    return 1 + sum(max(0, n - 1) * s for n, s in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))


class Form(NamedTuple):
    """What layouts do not tell."""

    total: bool  # the last output's batch axis is for show: the kernel gets a sum over samples
    rows: int  # integer inputs are below this
    ascending_ids: bool


class Trial:
    """Only the layout of `inputs` and `outputs` is used."""

    def __init__(
        self,
        kernel: Callable[..., None],
        reference: Callable[..., None],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        options: dict[str, Any],
        device: torch.device,
        form: Form,
        *,
        max_samples: int = _MAX_SAMPLES,
    ) -> None:
        self._kernel, self._reference, self._options = kernel, reference, options
        self._device, self._form = device, form
        tensors = [tensor for tensor in (*inputs, *outputs) if tensor is not None]
        samples = max(2, min(max_samples, _MAX_VALUES // sum(map(_span, tensors[: len(tensors) - form.total]))))
        self._generator = torch.Generator(self._device).manual_seed(0)
        self._inputs = [None if tensor is None else self._random_like(tensor, samples) for tensor in inputs]
        self._outputs = [self._random_like(tensor, samples) for tensor in outputs[: len(outputs) - form.total]]
        if form.total:
            self._outputs.append(self._random_like(outputs[-1], 1)[0])
        self.tolerance = max(TOLERANCES.get(tensor.dtype, 0.0) for tensor in tensors)
        if self._device.type == "cuda" and "tf32" in _precision():
            self.tolerance = max(self.tolerance, _TF32_TOLERANCE)

    def _random_like(self, tensor: Tensor, samples: int) -> Tensor:
        span = _span(tensor)
        storage = torch.empty(samples * span, dtype=tensor.dtype, device=self._device)
        if tensor.is_floating_point():
            storage.normal_(generator=self._generator)
        else:
            storage.random_(self._form.rows, generator=self._generator)
        values = storage.as_strided((samples, *tensor.shape[1:]), (span, *tensor.stride()[1:]))
        return values.sort(1).values if self._form.ascending_ids and not tensor.is_floating_point() else values

    def error(self) -> float:
        """The kernel's largest error over the reference's largest value. Infinite if it leaves a NaN."""
        if not self._options.get("accumulate", self._form.total):
            for output in self._outputs:
                output.fill_(math.nan)
        expected = [output.clone() for output in self._outputs]
        self._reference(*self._inputs, *expected, **self._options)
        self._kernel(*self._inputs, *self._outputs, **self._options)
        worst = 0.0
        for found, wanted in zip(self._outputs, expected, strict=True):
            scale = max(float(torch.linalg.vector_norm(wanted, math.inf)), 1e-30)
            error = float(wanted.sub_(found).abs_().max()) / scale
            worst = max(worst, math.inf if math.isnan(error) else error)
        return worst

    def times(self, rounds: int = _ROUNDS, calls: int = _CALLS) -> tuple[float, float]:
        """Seconds a call of the kernel and of the reference, launch included. Call it after `error`, the warm-up."""
        pairs = [(self._time(self._kernel, calls), self._time(self._reference, calls)) for _ in range(rounds)]
        return min(pair[0] for pair in pairs), min(pair[1] for pair in pairs)

    def _time(self, function: Callable[..., None], calls: int) -> float:
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize(self._device)
        start = time.perf_counter()
        for _ in range(calls):
            function(*self._inputs, *self._outputs, **self._options)
        synchronize(self._device)
        return (time.perf_counter() - start) / calls
