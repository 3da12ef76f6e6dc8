"""How a vmapped pass tells the ladder that it cannot go on.

These derive from BaseException so that a model's `except Exception` cannot take them for errors of its own, and
carry on down a path that the loop would not take.
"""


class Stop(BaseException):
    pass


class NeedsLoop(Stop):
    """The samples must run one at a time."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Split(Stop):
    """The samples disagree on a value that Python reads. `groups` holds the positions of those that agree."""

    def __init__(self, groups: list[list[int]], reason: str) -> None:
        self.groups, self.reason = groups, reason
