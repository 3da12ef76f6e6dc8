"""One task from start to end: check each contender, race those that are right, and measure their memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from bench import memory, results
from bench.arena import Arena
from bench.child import Child
from bench.contenders import Contender
from bench.errors import TIMED_OUT, Failed
from bench.names import PLAIN
from bench.results import OK, Record
from bench.selection import Task
from bench.timing import Race

MEMORY_FIELDS = {"peak_bytes", "memory_failure"}


class Referee:
    """Runs contenders in other processes, so that one that is killed or never ends costs only its own figures."""

    def __init__(self, deadline: float = math.inf) -> None:
        self._arena = Child(Arena, deadline=deadline)
        self._forks = Child(memory.Forks, memory.untuned_environment(), deadline)

    def close(self) -> None:
        self._arena.stop()
        self._forks.stop()

    def measure(
        self, task: Task, contenders: Sequence[Contender], drive: Callable[[Race], object] = lambda race: None
    ) -> Record:
        """The first contender is the plain step. `drive` may advance the race, to put another clock around it."""
        record = results.new_record(task)
        figures = record["contenders"]
        try:
            record |= self._arena.call(Arena.describe, task)
            timers = {}
            for contender in contenders:
                self._attempt(figures, Arena.check, task, contender)
                if contender.name not in figures:
                    timers[contender.name] = partial(self._attempt, figures, Arena.time, task, contender)
            race = Race(timers, task.config.timing)
            drive(race)
            figures |= {name: {"status": OK, **asdict(times)} for name, times in race.finish().items()}
        except Failed as failed:  # of the workload or of its plain step, so there is nothing to compare with
            self._arena.stop()
            return record | {"contenders": {PLAIN: asdict(failed.failure)}}
        self.add_memory(task, record, contenders)
        return record

    def add_memory(self, task: Task, record: Record, contenders: Sequence[Contender]) -> None:
        """Measure those of the contenders whose memory the config asks for and the record lacks."""
        on_gpu = task.config.device == "cuda"
        if not on_gpu:
            self._clear()
        for contender in lacking_memory(task, record, contenders):
            figures = record["contenders"][contender.name]
            child, method = (self._arena, Arena.peak) if on_gpu else (self._forks, memory.Forks.peak)
            try:
                figures["peak_bytes"] = child.call(method, task, contender, limit=_limit(task, contender))
            except Failed as failed:
                figures["memory_failure"] = asdict(failed.failure)
        if on_gpu:
            self._clear()

    def _clear(self) -> None:
        try:
            self._arena.call(Arena.clear)
        except Failed:
            self._arena.stop()

    def _attempt(self, figures: Record, method: Callable[..., Any], task: Task, contender: Contender) -> Any:
        """A failure is recorded and gives None, but the plain step's is raised."""
        try:
            if method is Arena.check:  # after a restart, building is not to count against the contender's limit
                self._arena.call(Arena.describe, task)
            return self._arena.call(method, task, contender, limit=_limit(task, contender))
        except Failed as failed:
            if contender.name == PLAIN:
                raise
            figures[contender.name] = asdict(failed.failure)
            if failed.failure.status == TIMED_OUT:
                figures[contender.name]["reason"] = f"still compiling at the limit of {_limit(task, contender):g} s"
            return None


def lacking_memory(task: Task, record: Record, contenders: Sequence[Contender]) -> list[Contender]:
    if not task.config.memory or not memory.can_measure(task.config.device):
        return []
    figures = {name: record["contenders"].get(name, {}) for name in (PLAIN, *task.config.memory)}
    timed = {name: found for name, found in figures.items() if found.get("status") == OK}
    return [c for c in contenders if c.name in timed and not timed[c.name].keys() & MEMORY_FIELDS]


def _limit(task: Task, contender: Contender) -> float:
    return task.config.timing.compile_seconds if contender.compiles else math.inf
