"""The line of the user's code that has called psg."""

import sys
import warnings
from types import FrameType


def user_frame() -> FrameType:
    """The innermost frame that is neither psg's nor torch's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("psg", "torch", "contextlib"):
        frame = frame.f_back
    return frame


def warn(message: str) -> None:
    """Warns at that line."""
    target, level = user_frame(), 1
    while sys._getframe(level - 1) is not target:
        level += 1
    warnings.warn(message, stacklevel=level)
