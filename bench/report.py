"""A workload's figures as a JSON record, and records as Markdown tables."""

import textwrap
from dataclasses import asdict
from typing import Any

from bench.checking import Failure
from bench.config import Config
from bench.contenders import CLIPPED, JOBS, PER_SAMPLE, PLAIN
from bench.environment import environment
from bench.memory import Memory
from bench.timing import Times
from bench.workloads import Workload

FORMAT_VERSION = 1
MEMORY_TARGET = 1.2
MIB = 2**20
# A resident set moves by a megabyte or so from run to run, which would swamp a smaller result.
LEAST_MEASURABLE_RESULT = 4 * MIB

Record = dict[str, Any]


def make_record(
    job: str,
    workload: Workload,
    config: Config,
    times: dict[str, Times],
    failures: dict[str, Failure],
    memory: Memory | None,
) -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "job": job,
        "workload": workload.name,
        "spec": asdict(config.workload(workload.name)),
        "environment": {"config": config.path.name, **environment(config.device)},
        "contenders": {name: {"status": "ok", **asdict(figures)} for name, figures in times.items()}
        | {name: asdict(failure) for name, failure in failures.items()},
        "memory": memory and {**asdict(memory), "excess_over_result": memory.excess_over_result},
    }


def markdown(records: list[Record]) -> str:
    """The report of one run."""
    sections = [_time_section(records), _failure_section(records), _memory_section(records), _footer(records[0])]
    return "\n\n".join(section for section in sections if section)


def _job(records: list[Record]) -> str:
    return str(records[0].get("job", PER_SAMPLE))


def _time_section(records: list[Record]) -> str:
    names = [name for name in JOBS[_job(records)] if name != PLAIN]
    rows = []
    for record in records:
        plain = record["contenders"][PLAIN]
        rounds = len(plain["seconds"])
        cells = [_time_cell(record["contenders"].get(name), rounds) for name in names]
        milliseconds = f"{1000 * plain['median_seconds']:.1f}"
        rows.append([record["workload"], record["spec"]["batch_size"], rounds, milliseconds, *cells])
    caption = f"Time for {_job(records)} over a plain forward and backward pass: median (quartiles) of the rounds."
    return markdown_table(caption, ["workload", "batch", "rounds", "plain, ms", *names], rows)


def _time_cell(figures: Record | None, rounds: int) -> str:
    if figures is None:
        return "-"
    if figures["status"] != "ok":
        return figures["status"]
    runs = len(figures["seconds"])
    low, high = figures["ratio_quartiles"]
    spread = "1 run" if runs == 1 else f"{low:.2f}-{high:.2f}" + (f", {runs} runs" if runs < rounds else "")
    return f"{figures['ratio']:.2f} ({spread})"


def _failure_section(records: list[Record]) -> str:
    return "\n".join(
        f"- {record['workload']}, {name}, {figures['status']}: {textwrap.shorten(figures['reason'], 140)}"
        for record in records
        for name, figures in record["contenders"].items()
        if figures["status"] != "ok"
    )


def _clipped_memory_section(records: list[Record]) -> str:
    rows = []
    for record in records:
        if memory := record["memory"]:
            sizes = [memory[key] for key in ("result_bytes", "plain_peak_bytes", "psg_peak_bytes")]
            rows.append(
                [record["workload"], *(f"{size / MIB:.1f}" for size in sizes), f"{sizes[2] / max(1, sizes[1]):.2f}"]
            )
    header = ["workload", "all gradients", "plain peak", "psg peak", "psg peak / plain peak"]
    return markdown_table("Peak memory in MiB, beyond the model and the batch.", header, rows) if rows else ""


def _memory_section(records: list[Record]) -> str:
    if _job(records) == CLIPPED:
        return _clipped_memory_section(records)
    rows = []
    for record in records:
        if memory := record["memory"]:
            sizes = [f"{memory[key] / MIB:.1f}" for key in ("plain_peak_bytes", "result_bytes", "psg_peak_bytes")]
            exact = record["environment"]["device"] == "cuda"
            measurable = exact or memory["result_bytes"] >= LEAST_MEASURABLE_RESULT
            excess = f"{memory['excess_over_result']:.2f}" if measurable else "too small to tell"
            rows.append([record["workload"], *sizes, excess])
    caption = (
        f"Peak memory in MiB, beyond the model and the batch. The last column's target is at most {MEMORY_TARGET}."
    )
    header = ["workload", "plain peak", "result", "psg peak", "(psg peak - plain peak) / result"]
    return markdown_table(caption, header, rows) if rows else ""


def _footer(record: Record) -> str:
    environment = record["environment"]
    tunables = environment["glibc_tunables"]
    return (
        f"{environment['config']}, fp32, on {environment['processor']} with {environment['threads']} CPU threads.\n"
        f"Allocator for the timings: {f'`GLIBC_TUNABLES={tunables}`' if tunables else 'default'}.\n"
        f"Versions: {', '.join(f'{name} {version}' for name, version in environment['versions'].items())}."
    )


def markdown_table(caption: str, header: list[str], rows: list[list[Any]]) -> str:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    return "\n".join([caption, "", *lines])
