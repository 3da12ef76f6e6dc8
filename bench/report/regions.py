"""Rewrite the marked regions of a page: the lines between `<!-- bench: NAME -->` and `<!-- /bench -->`."""

import re
from collections.abc import Mapping
from pathlib import Path

from bench.errors import UsageError

_MARKER = re.compile(r"\ufeff?\s*<!--\s*(?:bench:\s*(?P<name>.*?)|/\s*bench)\s*-->\s*")


def rewritten(path: Path, sections: Mapping[str, str]) -> tuple[str, list[str]]:
    """The page's new text, and the regions that stay as they were because their section is empty."""
    try:
        lines = path.read_bytes().decode().splitlines(keepends=True)
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: cannot be read as UTF-8 text: {error}") from error
    new: list[str] = []
    kept, regions, fenced = [], 0, False
    opened: tuple[str, int] | None = None  # a region's name, and the index in `new` of its first line
    for number, line in enumerate(lines, 1):
        fenced ^= line.lstrip().startswith("```")
        if not fenced and (marker := _MARKER.fullmatch(line)):
            name = marker["name"]
            if name is None and opened is None:
                raise UsageError(f"{path}, line {number}: this ends a region, but none has begun")
            if name is not None and opened is not None:
                raise UsageError(f"{path}, line {number}: the region {opened[0]!r} has no <!-- /bench --> before this")
            if name is not None and name not in sections:
                raise UsageError(f"{path}, line {number}: no section {name!r}; there are {', '.join(sections)}")
            if opened is None:
                opened, regions = (name, len(new) + 1), regions + 1
            else:
                (name, start), opened = opened, None
                if sections[name]:
                    newline = "\r\n" if new[start - 1].endswith("\r\n") else "\n"
                    new[start:] = [f"\n{sections[name]}\n\n".replace("\n", newline)]
                else:
                    kept.append(name)
        new.append(line)
    if opened is not None:
        raise UsageError(f"{path}: the region {opened[0]!r} has no <!-- /bench -->")
    if not regions:
        raise UsageError(f"{path}: it has no region, such as <!-- bench: workloads --> and then <!-- /bench -->")
    return "".join(new), kept
