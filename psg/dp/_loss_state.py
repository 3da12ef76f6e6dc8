"""Checks that a loss carries nothing from one sample to the next, as a running mean of its own would.

The engine gives each sample the model's state at the call, but it does not follow state outside the model.
"""

import contextlib
import functools
import gc
import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from psg._batch import Batch
from psg._errors import PsgValueError, is_out_of_memory
from psg.dp._isolation import Comparing
from psg.dp._keys import Key
from psg.dp._loading import Source
from psg.transforms import torch_internals

_MOST_OBJECTS, _LONGEST = 5000, 256


@contextlib.contextmanager
def watched(loss_fn: Any, model: nn.Module, source: Source, comparing: Comparing) -> Iterator[None]:
    """Around a pass. If it changes what the loss can reach, which may be a log, a few more tell if that matters."""
    before = _marks(loss_fn, model)
    yield
    if [mark for _, mark in before] == [mark for _, mark in _marks(loss_fn, model)]:
        return
    failure = None
    with Key.of(0).in_global_generators():
        rows = Batch(source.batch(source.spread(2)))
        try:
            with comparing(rows.one(0)) as comparison:
                if not comparison.remembers(rows.one(0), rows.one(rows.size - 1)):
                    return
        except RuntimeError as error:
            if is_out_of_memory(error) or "escaped" not in str(error):
                raise
            failure = error  # it computes with a tensor that it kept from the vmapped pass
    raise PsgValueError(
        "loss_fn keeps state that changes with each call and feeds into the next, such as a running mean or a bank of "
        "features. One record could then change the gradients of others. Compute such values from public data, and "
        "take a schedule from dp.steps_taken."
    ) from failure


def _marks(loss_fn: Any, model: nn.Module) -> list[tuple[Any, Any]]:
    """The nearest objects that the loss can reach outside the model, each with a value that a change to it changes."""
    seen, pending = set(map(id, (*model.modules(), *model.parameters()))), deque([loss_fn])
    marks: list[tuple[Any, Any]] = []
    while pending and len(marks) < _MOST_OBJECTS:
        if id(value := pending.popleft()) in seen:
            continue
        seen.add(id(value))
        mark: Any = id(value)
        if isinstance(value, Tensor):
            mark = mark, torch_internals.version(value)
        elif isinstance(value, np.ndarray):
            mark = mark, value.flat[:_LONGEST].tobytes()
        elif isinstance(value, dict | list | tuple | deque):
            mark = mark, len(value)
            pending += list(value.values() if isinstance(value, dict) else value) if len(value) <= _LONGEST else ()
        elif inspect.isfunction(value):
            pending += gc.get_referents(*value.__closure__ or ())
            pending += [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
            pending += value.__defaults__ or ()
        elif inspect.ismethod(value):
            pending += [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif not (inspect.ismodule(value) or inspect.isclass(value) or type(value).__module__.startswith("psg.")):
            pending += getattr(value, "__dict__", {}).values()
        marks.append((value, mark))  # the value is held, so that no other gets its id
    return marks
