"""psg and its peers against a plain step, for the chosen job. A wrong answer from psg fails; no time does."""

from typing import Any

import pytest

from bench.measuring import Referee
from bench.names import PSG
from bench.results import Record, faults
from bench.selection import Task
from bench.timing import Race


def _test_job(benchmark: Any, task: Task, referee: Referee, records: list[Record]) -> None:
    def drive(race: Race) -> None:
        # pytest-benchmark's own statistics are psg's, with a message to its process and back. The other contenders take
        # their turns in between, as set-up.
        if PSG in race.rounds:
            benchmark.pedantic(race.run_next, setup=lambda: race.run_until(PSG), rounds=race.rounds[PSG])

    record = referee.measure(task, task.contenders, drive)
    benchmark.extra_info.update(record)
    records.append(record)
    if found := faults(record):
        pytest.fail("\n".join(found), pytrace=False)


# pytest-benchmark compares runs by a test's name. conftest.py keeps the one of the chosen job.
test_per_sample_grads = test_grad_norms = test_clipped_grads = test_dp_step = _test_job
