"""psg and its peers against a plain step, for the chosen job. A wrong answer from psg fails; no time does."""

from typing import Any

import pytest

from bench.checking import Failure, checked_steps
from bench.config import Config
from bench.contenders import CLIPPED, PER_SAMPLE, PSG
from bench.memory import Memory
from bench.report import Record, make_record
from bench.timing import Race
from bench.workloads import build

Peaks = dict[str, Memory | Failure]


# The peers' notices about their own hooks and fallbacks would bury the report.
@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:There is a performance drop")
def test_per_sample_grads(
    benchmark: Any, workload_name: str, bench_config: Config, memory: Peaks, records: list[Record]
) -> None:
    _run(PER_SAMPLE, benchmark, workload_name, bench_config, memory, records)


def test_clipped_grads(
    benchmark: Any, workload_name: str, bench_config: Config, memory: Peaks, records: list[Record]
) -> None:
    _run(CLIPPED, benchmark, workload_name, bench_config, memory, records)


def _run(
    job: str, benchmark: Any, workload_name: str, bench_config: Config, memory: Peaks, records: list[Record]
) -> None:
    workload = build(workload_name, bench_config)
    steps, failures = checked_steps(workload, job)

    race = Race(steps, bench_config.timing, workload.device)
    if PSG in steps:
        # pytest-benchmark's own statistics are psg's. The other contenders take their turns in between, as set-up.
        benchmark.pedantic(race.run_next, setup=lambda: race.run_until(PSG), rounds=race.rounds[PSG])
    peaks = memory.get(workload_name)
    record = make_record(
        job, workload, bench_config, race.finish(), failures, peaks if isinstance(peaks, Memory) else None
    )
    benchmark.extra_info.update(record)
    records.append(record)

    if PSG in failures:
        pytest.fail(f"psg, {failures[PSG].status}: {failures[PSG].reason}", pytrace=False)
    if isinstance(peaks, Failure):
        pytest.fail(f"measuring memory failed: {peaks.reason}", pytrace=False)
