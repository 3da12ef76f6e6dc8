"""Measure what a results file lacks, and save it after each task."""

import contextlib
import copy
import math
import sys
import time
from pathlib import Path

from bench import results
from bench.config import Config
from bench.errors import OutOfTime, UsageError
from bench.files import sole_writer
from bench.measuring import MEMORY_FIELDS, Referee, lacking_memory
from bench.names import PLAIN, PSG
from bench.results import OK, Record
from bench.selection import Task, tasks


def run(config: Config, path: Path, *, redo: bool = False, deadline: float = math.inf) -> tuple[list[Record], int]:
    """Return the records of the config's tasks, and the number of tasks that the deadline left unfinished.

    With `redo`, the chosen contenders are measured again. The figures of the others stay.
    """
    chosen = {(task.workload, task.dtype, task.job): task for task in tasks(config)}
    with sole_writer(path), contextlib.closing(Referee(deadline)) as referee:
        saved = {results.key(r): r for r in results.load(path, to_extend=True)} if path.exists() else {}
        for key, task in chosen.items():
            _check_comparable(task, key, saved, path, redo)
        left = {key: task for key, task in chosen.items() if redo or not _is_complete(task, saved.get(key))}
        if not left:
            print("The file has all that was asked for. --redo measures it again.", file=sys.stderr)
        with contextlib.suppress(OutOfTime):
            for key, task in list(left.items()):
                began = time.monotonic()
                saved[key] = _complete(referee, task, copy.deepcopy(saved.get(key)), redo)
                results.save(path, list(saved.values()))
                del left[key]
                print(f"{task}: {time.monotonic() - began:.0f} s, {len(left)} to go", file=sys.stderr, flush=True)
    return [saved[key] for key in chosen if key in saved], len(left)


def _check_comparable(
    task: Task, key: tuple, saved: dict[tuple[str, str, str], Record], path: Path, redo: bool
) -> None:
    new = results.new_record(task)
    if key in saved and saved[key]["spec"] != new["spec"] and not redo:
        there, here = (spec | spec["sizes"] for spec in (saved[key]["spec"], new["spec"]))
        name = next(name for name in here | there if name != "sizes" and there.get(name) != here.get(name))
        raise UsageError(
            f"{path}: its {task.workload} has {name} = {there.get(name)}, but the config's has {here.get(name)}. "
            "Pass --redo to replace it, or choose another --out."
        )
    for record in saved.values():
        here, there = (found | found["versions"] for found in (new["environment"], record["environment"]))
        for name, value in here.items():
            if name not in ("config", "versions") and there.get(name) != value:
                raise UsageError(
                    f"{path}: it was measured with {name} = {there.get(name)}, and this run has {value}. "
                    "Choose another --out."
                )


def _is_complete(task: Task, record: Record | None) -> bool:
    if record is None:
        return False
    if record["contenders"][PLAIN]["status"] != OK:
        return True
    timed = all(contender.name in record["contenders"] for contender in task.contenders)
    return timed and not lacking_memory(task, record, task.contenders)


def _complete(referee: Referee, task: Task, old: Record | None, redo: bool) -> Record:
    if old is None or old["spec"] != results.new_record(task)["spec"] or old["contenders"][PLAIN]["status"] != OK:
        return referee.measure(task, task.contenders)
    plain, *others = task.contenders
    wanted = [contender for contender in others if redo or contender.name not in old["contenders"]]
    if wanted or redo:
        # Each ratio is to the plain step of its own round, so figures from different races can stand side by side.
        before, after = old["contenders"], referee.measure(task, [plain, *wanted])["contenders"]
        if after[PLAIN]["status"] != OK:
            raise UsageError(f"{task}: the plain step ran before, but now fails: {after[PLAIN]['reason']}")
        # The plain time on record stays that of psg's race.
        plain_figures = before[PLAIN] | after[PLAIN] if PSG in after or not wanted else before[PLAIN]
        for name in after.keys() & before.keys() - set(task.config.memory):
            if after[name]["status"] == OK:
                after[name] |= {key: before[name][key] for key in MEMORY_FIELDS if key in before[name]}
        old["contenders"] = before | after | {PLAIN: plain_figures}
    if lacking_memory(task, old, task.contenders):
        referee.add_memory(task, old, task.contenders)
    return old
