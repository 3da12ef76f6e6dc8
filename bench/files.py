"""Files that are whole or absent, whenever the process dies, and that one run writes at a time."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from bench.errors import UsageError


def write_whole(path: Path, text: str) -> None:
    path = path.resolve()  # a link stays a link
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from error


def check_version(found: object, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise UsageError(f"format_version must be a positive integer, got {found!r}")
    if found > newest:
        raise UsageError(f"format_version is {found}, but this suite reads versions up to {newest}")


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    if path.is_dir():
        raise UsageError(f"{path}: is a folder, and the results need a file")
    lock = filelock.FileLock(f"{path}.lock", timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"{path}: another run is writing to it") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()
