"""Tensors that a pass makes without looking at a sample, such as `torch.zeros(3)`.

All samples share such a tensor, which is cheap, until sample data is written into it. The pass then runs again, and
the line that made the tensor makes one for each sample.
"""

import sys
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from psg.transforms import torch_internals
from psg.transforms.levels import Level, to_front
from psg.transforms.ops import Op, tensors_in, written_by
from psg.transforms.signals import Stop
from psg.transforms.torch_internals import address

Site = tuple[CodeType, int, str]
_MAX_RETRIES = 12


def user_frame() -> FrameType:
    """The innermost frame that is neither psg's nor torch's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("psg", "torch", "contextlib"):
        frame = frame.f_back
    return frame


def _site(op: Op) -> Site:
    frame = user_frame()
    return frame.f_code, frame.f_lasti, op.name


class Fresh:
    """One call's record. An address is never reused by a tensor from before the call, so stale entries do no harm."""

    def __init__(self) -> None:
        self._sites: dict[int, Site] = {}
        self._per_sample: set[Site] = set()

    def __contains__(self, tensor: Tensor) -> bool:
        return address(tensor) in self._sites

    def follow(self, op: Op, args: Any, kwargs: dict[str, Any], result: Any, level: Level | None = None) -> Any:
        """Notes the new memory in an op's result. Returns the result, batched where an earlier pass needed that."""
        if isinstance(result, list | tuple):
            items = [self.follow(op, args, kwargs, item, level) for item in result]
            return result if all(a is b for a, b in zip(items, result, strict=True)) else type(result)(items)
        if not isinstance(result, Tensor) or (level and level.varies(result)):
            return result
        start = address(result)
        if any(address(tensor) == start for tensor in tensors_in((*args, *kwargs.values()))):
            return result
        site = self._sites[start] = _site(op)
        if level and site in self._per_sample and level.is_innermost():
            level.widened = True
            copies = torch_internals.below_level(lambda: to_front(result, None, level.info.batch_size).clone())
            return torch_internals.wrap(copies, level.number)
        return result

    def before_write(self, op: Op, args: Any, kwargs: dict[str, Any], level: Level) -> None:
        """Has the pass run again if this op, given with its stand-ins, puts sample data into a shared fresh tensor."""
        drawn = op.random and level.info.randomness == "different"
        if drawn or any(map(level.varies, tensors_in((*args, *kwargs.values())))):
            for target in written_by(op, args, kwargs):
                site = None if level.varies(target) else self._sites.get(address(target))
                if site and site not in self._per_sample and len(self._per_sample) < _MAX_RETRIES:
                    self._per_sample.add(site)
                    raise Stop(f"{op.name} writes sample data into a new tensor", retry=True)
