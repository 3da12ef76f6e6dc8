"""The options, fixtures and terminal summary of `pytest bench`."""

from pathlib import Path

import pytest
import torch

from bench.checking import Failure
from bench.config import Config, ConfigError, load_config
from bench.contenders import JOBS, PER_SAMPLE
from bench.memory import Memory, can_measure, measure_memory
from bench.report import Record, markdown

DEFAULT_CONFIG = Path(__file__).parents[1] / "configs" / "bench-cpu.toml"

_CONFIG = pytest.StashKey[Config]()
_NAMES = pytest.StashKey[list[str]]()
_RECORDS = pytest.StashKey[list[Record]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("psg benchmarks")
    group.addoption("--config", default=DEFAULT_CONFIG, help="the workloads' TOML file (configs/bench-cpu.toml)")
    group.addoption("--workloads", metavar="A,B", help="the workloads to run (all of the config's)")
    group.addoption("--job", default=PER_SAMPLE, choices=list(JOBS), help=f"the function to measure ({PER_SAMPLE})")
    group.addoption("--skip-memory", action="store_true", help="measure only time")


def pytest_configure(config: pytest.Config) -> None:
    try:
        bench_config = load_config(config.getoption("--config", DEFAULT_CONFIG))
        chosen = config.getoption("--workloads", None)
        names = [name.strip() for name in chosen.split(",")] if chosen else list(bench_config.workloads)
        for name in names:
            bench_config.workload(name)
    except ConfigError as error:
        raise pytest.UsageError(str(error)) from error
    if bench_config.device == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError(f'{bench_config.path}: device is "cuda", but torch finds no CUDA device')
        # Convolutions default to TF32, whose rounding would fail the check against the loop.
        torch.backends.cudnn.allow_tf32 = False
    config.stash[_CONFIG] = bench_config
    config.stash[_NAMES] = list(dict.fromkeys(names))
    config.stash[_RECORDS] = []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "workload_name" in metafunc.fixturenames:
        metafunc.parametrize("workload_name", metafunc.config.stash[_NAMES])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    others = {f"test_{job}" for job in JOBS if job != config.getoption("--job", PER_SAMPLE)}
    items[:] = [item for item in items if getattr(item, "originalname", None) not in others]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if records := config.stash[_RECORDS]:
        terminalreporter.section("psg against a plain step")
        terminalreporter.write_line(markdown(records))


@pytest.fixture(scope="session")
def bench_config(pytestconfig: pytest.Config) -> Config:
    return pytestconfig.stash[_CONFIG]


@pytest.fixture(scope="session")
def records(pytestconfig: pytest.Config) -> list[Record]:
    """What the terminal summary shows."""
    return pytestconfig.stash[_RECORDS]


@pytest.fixture(scope="session")
def memory(request: pytest.FixtureRequest, bench_config: Config) -> dict[str, Memory | Failure]:
    """Peak memory of every selected workload, measured in one go so that the libraries are imported once."""
    if request.config.getoption("--skip-memory", False) or not can_measure(bench_config):
        return {}
    selected = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    names = [params["workload_name"] for params in selected if "workload_name" in params]
    return measure_memory(names, bench_config, request.config.getoption("--job", PER_SAMPLE))
