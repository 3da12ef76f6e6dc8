"""Peak memory of a plain step and of psg, over what the model, the batch and the libraries already hold.

On a CPU this is the high-water mark of the resident set, which needs Linux and a fresh process for each figure.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path

import torch

from bench.checking import Failure
from bench.config import Config, load_config
from bench.contenders import JOBS, PER_SAMPLE, PSG, Step, plain_step
from bench.workloads import Workload, build

_LIBRARIES = {
    "resnet": "torchvision.models",
    "vit": "timm.models",
    "gpt2": "transformers.models.gpt2.modeling_gpt2",
    "bert": "transformers.models.bert.modeling_bert",
}


@dataclass(frozen=True)
class Memory:
    plain_peak_bytes: int
    psg_peak_bytes: int
    result_bytes: int  # of all per-sample gradients, whatever the job

    @property
    def excess_over_result(self) -> float:
        """What psg takes beyond a plain step, in units of its result."""
        return (self.psg_peak_bytes - self.plain_peak_bytes) / self.result_bytes


def can_measure(config: Config) -> bool:
    return config.device == "cuda" or platform.libc_ver()[0] == "glibc"


def measure_memory(names: list[str], config: Config, job: str = PER_SAMPLE) -> dict[str, Memory | Failure]:
    """Measure these workloads. One that raises, or whose process is killed, does not stop the others."""
    if config.device == "cuda":
        return {name: _measure_both(name, config, job, _measure) for name in names}

    # Timing may tune the allocator to keep what it frees, which would hide a step inside the baseline. The fixed
    # threshold stops glibc from doing so by itself: every tensor of some size goes back to the system when freed.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("GLIBC_TUNABLES", "MALLOC_"))}
    env["MALLOC_MMAP_THRESHOLD_"] = str(64 * 1024)
    command = [sys.executable, "-m", "bench.memory", str(config.path.resolve()), job, *names]
    child = subprocess.run(command, env=env, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"measuring memory failed with exit status {child.returncode}:\n{child.stderr}")
    results = json.loads(child.stdout.splitlines()[-1])
    return {name: Failure(**fields) if "status" in fields else Memory(**fields) for name, fields in results.items()}


def peak_bytes(step: Step, device: torch.device) -> int:
    """How far one call raises this process's memory on the device."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        baseline = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - baseline

    # Free pages that stayed resident could be reused without showing.
    ctypes.CDLL(None).malloc_trim(0)
    # 5 resets the high-water mark: see proc_pid_clear_refs(5).
    Path("/proc/self/clear_refs").write_text("5")
    baseline = _status_bytes("VmRSS")
    step()
    return _status_bytes("VmHWM") - baseline


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _measure(name: str, config: Config, prepare: Callable[[Workload], Step]) -> tuple[int, int]:
    workload = build(name, config)
    # A first call loads code and starts threads, which belong to the baseline. It is small, so that a buffer that is
    # kept between calls cannot hide there too.
    prepare(replace(workload, batch=workload.samples(0, 2)))()
    return peak_bytes(prepare(workload), workload.device), workload.result_bytes


def _measure_in_fork(name: str, config: Config, prepare: Callable[[Workload], Step]) -> tuple[int, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, name, config, prepare).result()


def _measure_both(name: str, config: Config, job: str, measure: Callable[..., tuple[int, int]]) -> Memory | Failure:
    try:
        plain_peak, _ = measure(name, config, plain_step)
        psg_peak, result = measure(name, config, JOBS[job][PSG])
    except Exception as error:
        return Failure.of(error)
    return Memory(plain_peak, psg_peak, result)


def main(config_path: str, job: str, *names: str) -> None:
    """Print the figures as JSON. This process only imports, so each fork of it is fresh but starts at once."""
    config = load_config(config_path)
    for name in names:
        import_module(_LIBRARIES.get(config.workload(name).model, "torch"))
    figures = {name: _measure_both(name, config, job, _measure_in_fork) for name in names}
    print(json.dumps({name: asdict(memory) for name, memory in figures.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
