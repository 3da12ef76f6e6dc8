"""Time contenders in interleaved rounds, so that a drift in the machine's speed hits all of them alike."""

import random
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from bench.config import Timing
from bench.names import PLAIN, PSG, PSG_BACKENDS
from bench.workloads import Step

# A peer that takes more than this many plain steps may sit out all rounds but the warm-up.
SLOW_RATIO = 10
# One within this of psg's time runs every round. From a few, the fastest of several peers would be the luckiest.
CLOSE_RATIO = 1.3

# Runs a contender once and returns the seconds, or None if it failed and is out of the race.
Timer = Callable[[], float | None]


@dataclass(frozen=True)
class Times:
    """A contender's time in each round, and the median and quartiles of its ratio to that round's plain step."""

    seconds: list[float]
    median_seconds: float
    ratio: float
    ratio_quartiles: tuple[float, float]


def seconds_of(step: Step, device: torch.device) -> float:
    synchronise(device)
    start = time.perf_counter()
    # The result is dropped on the clock: every contender pays to allocate and to free its own.
    step()
    synchronise(device)
    return time.perf_counter() - start


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Race:
    """A schedule of timed runs. Making one runs a warm-up round, which decides how many rounds follow.

    The schedule can be advanced in pieces, so that pytest-benchmark can put its own clock around one contender.
    """

    def __init__(self, timers: Mapping[str, Timer], timing: Timing) -> None:
        self._timers = timers
        self._warm_up = {name: seconds for name, timer in timers.items() if (seconds := timer()) is not None}
        self._seconds: dict[str, list[float]] = {name: [] for name in self._warm_up}
        self.rounds = plan_rounds(self._warm_up, timing)

        self._pending: deque[str] = deque()
        # A step inherits the caches of the one before it, so the order changes from round to round.
        order = random.Random(0)
        for index in range(self.rounds[PLAIN]):
            names = [name for name, rounds in self.rounds.items() if index < rounds]
            self._pending.extend(order.sample(names, len(names)))

    def run_next(self) -> None:
        if not self._pending:
            return
        name = self._pending.popleft()
        if (seconds := self._timers[name]()) is not None:
            self._seconds[name].append(seconds)
        else:
            del self._seconds[name]
            self._pending = deque(other for other in self._pending if other != name)

    def run_until(self, name: str) -> None:
        """Advance until it is this contender's turn."""
        while self._pending and self._pending[0] != name:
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


def plan_rounds(warm_up: dict[str, float], timing: Timing) -> dict[str, int]:
    """How many rounds each contender runs, given its warm-up time. With none, the warm-up time is its figure.

    The plain step and psg run the rounds that fit in `seconds`, from `min_rounds` to `max_rounds`. So do
    peers that are close to psg. Each other runs those that fit in `peer_seconds`, and at least `min_peer_rounds` unless
    it is slow. Without `peer_seconds`, all but the slow run every round and share `seconds`.
    """
    peers = {name for name in warm_up if name not in (PLAIN, *PSG_BACKENDS)}
    slow = {name for name in peers if warm_up[name] > SLOW_RATIO * warm_up[PLAIN]}
    budgeted, budget = (slow, timing.seconds) if timing.peer_seconds is None else (peers, timing.peer_seconds)
    round_seconds = sum(seconds for name, seconds in warm_up.items() if name not in budgeted)
    rounds = min(max(int(timing.seconds / round_seconds), timing.min_rounds), timing.max_rounds)
    if timing.peer_seconds is not None:
        budgeted = {name for name in peers if warm_up[name] > CLOSE_RATIO * warm_up.get(PSG, 0)}
    return {
        name: min(rounds, max(int(budget / seconds), 0 if name in slow else timing.min_peer_rounds))
        if name in budgeted
        else rounds
        for name, seconds in warm_up.items()
    }


def _summarise(seconds: list[float], plain_seconds: list[float]) -> Times:
    low, median, high = np.quantile(np.divide(seconds, plain_seconds[: len(seconds)]), [0.25, 0.5, 0.75]).tolist()
    return Times(seconds, float(np.median(seconds)), median, (low, high))
