"""What tables and plots both ask of records."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from bench import names
from bench.results import OK, Record

MIB = 2**20

Key = TypeVar("Key", bound=Hashable)


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def by_job(records: Iterable[Record]) -> dict[str, list[Record]]:
    groups = grouped(records, lambda record: record["job"])
    return {job: groups[job] for job in names.JOBS if job in groups}


def unswept(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if not record.get("sweep")]


def sweeps(records: Iterable[Record]) -> dict[tuple[str, str, str], list[Record]]:
    """The points of each sweep, dtype and job, in ascending order."""
    swept = sorted((record for record in records if record.get("sweep")), key=lambda r: names.JOBS.index(r["job"]))
    groups = grouped(swept, lambda record: (record["sweep"]["name"], record["dtype"], record["job"]))
    return {key: sorted(points, key=swept_value) for key, points in groups.items()}


def swept_value(record: Record) -> int:
    return (record["spec"] | record["spec"]["sizes"])[record["sweep"]["over"]]


def swept_axis(record: Record) -> str:
    over = record["sweep"]["over"]
    return {"batch_size": "B", "length": "T"}.get(over, over)


def label(record: Record) -> str:
    return record["workload"] + ("" if record["dtype"] == names.FLOAT32 else f" {record['dtype']}")


def figure(record: Record, contender: str, name: str) -> float | None:
    """None where the contender did not run or failed."""
    figures = record["contenders"].get(contender, {})
    return figures.get(name) if figures.get("status") == OK else None


def contenders(records: Sequence[Record], having: str | None = None) -> list[str]:
    """Those that are not the plain step, in the usual order. With `having`, those that have that figure somewhere."""
    found = dict.fromkeys(
        name
        for record in records
        for name in record["contenders"]
        if name != names.PLAIN and (having is None or figure(record, name, having) is not None)
    )
    order = names.CONTENDERS
    return [name for name in order if name in found] + [name for name in found if name not in order]


def fastest(record: Record, among: Iterable[str]) -> tuple[float, str] | None:
    return min(((ratio, name) for name in among if (ratio := figure(record, name, "ratio"))), default=None)
