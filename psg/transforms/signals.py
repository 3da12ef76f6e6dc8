"""How a vmapped pass tells the ladder that it cannot go on."""

from collections.abc import Sequence

Groups = Sequence[Sequence[int]]


class Stop(BaseException):
    """The samples must run one at a time or, where `groups` gives their positions, in groups that agree on a value.

    It is no Exception, so that a model's `except Exception` cannot take it for an error of its own, and carry on
    down a path that the loop would not take.
    """

    def __init__(self, reason: str, groups: Groups = ()) -> None:
        self.reason, self.groups = reason, groups
