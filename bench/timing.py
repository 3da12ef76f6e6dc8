"""Time contenders in interleaved rounds, so that a drift in the machine's speed hits all of them alike."""

import random
import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from bench.config import Timing
from bench.contenders import PLAIN, PSG, Step

# A peer that takes more than this many plain steps may sit out the later rounds.
SLOW_RATIO = 10


@dataclass(frozen=True)
class Times:
    """A contender's time in each round, and the median and quartiles of its ratio to that round's plain step."""

    seconds: list[float]
    median_seconds: float
    ratio: float
    ratio_quartiles: tuple[float, float]


class Race:
    """A schedule of timed runs. Making one runs a warm-up round, which decides how many rounds follow.

    The schedule can be advanced in pieces, so that pytest-benchmark can put its own clock around one contender.
    """

    def __init__(self, steps: dict[str, Step], timing: Timing, device: torch.device) -> None:
        self._steps = steps
        self._device = device
        self._warm_up = {name: self._time(name) for name in steps}
        self._seconds: dict[str, list[float]] = {name: [] for name in steps}
        self.rounds = plan_rounds(self._warm_up, timing)

        self._pending: deque[str] = deque()
        # A step inherits the caches of the one before it, so the order changes from round to round.
        order = random.Random(0)
        for index in range(self.rounds[PLAIN]):
            names = [name for name in steps if index < self.rounds[name]]
            self._pending.extend(order.sample(names, len(names)))

    def run_next(self) -> None:
        name = self._pending.popleft()
        self._seconds[name].append(self._time(name))

    def run_until(self, name: str) -> None:
        """Advance until it is this contender's turn."""
        while self._pending[0] != name:
            self.run_next()

    def finish(self) -> dict[str, Times]:
        """Run what is left of the schedule."""
        while self._pending:
            self.run_next()
        return {
            name: _summarise(seconds, self._seconds[PLAIN])
            if seconds
            else _summarise([self._warm_up[name]], [float(np.median(self._seconds[PLAIN]))])
            for name, seconds in self._seconds.items()
        }

    def _time(self, name: str) -> float:
        self._synchronise()
        start = time.perf_counter()
        # The result is dropped on the clock: every contender pays to allocate and to free its own.
        self._steps[name]()
        self._synchronise()
        return time.perf_counter() - start

    def _synchronise(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def plan_rounds(warm_up: dict[str, float], timing: Timing) -> dict[str, int]:
    """How many rounds each contender runs, given its warm-up time. With none, the warm-up time is its figure."""
    slow = {name for name, seconds in warm_up.items() if name != PSG and seconds > SLOW_RATIO * warm_up[PLAIN]}
    round_seconds = sum(seconds for name, seconds in warm_up.items() if name not in slow)
    rounds = min(max(int(timing.seconds / round_seconds), timing.min_rounds), timing.max_rounds)
    return {name: min(rounds, int(timing.seconds / warm_up[name])) if name in slow else rounds for name in warm_up}


def _summarise(seconds: list[float], plain_seconds: list[float]) -> Times:
    low, median, high = np.quantile(np.divide(seconds, plain_seconds[: len(seconds)]), [0.25, 0.5, 0.75]).tolist()
    return Times(seconds, float(np.median(seconds)), median, (low, high))
