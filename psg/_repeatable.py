"""Calls that another process can repeat bit for bit.

Two things that a process picks up on its way change how a call rounds and draws: the timings that choose kernels, and
the lessons that choose rungs. Here no kernel is timed, and the lessons are text that can be saved.
"""

import contextlib
import dataclasses
import json
from collections.abc import Hashable, Iterator
from typing import Any

from psg.factors._backend import untimed
from psg.transforms import lessons
from psg.transforms.lessons import Lessons

# Text of another layout is ignored. That costs a failed pass, and releases need not agree bit for bit anyway.
_LAYOUT = 1


class Notebook:
    """The lessons of one model and loss, apart from those of all other calls. They may depend on the data."""

    def __init__(self, text: str = "") -> None:
        saved = json.loads(text) if text else {}
        pages = saved["pages"] if saved.get("layout") == _LAYOUT else {}
        self._pages: dict[Hashable, Lessons] = {setting: _read(page) for setting, page in pages.items()}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = lessons.notebook.set(self._pages)
        try:
            with untimed():
                yield
        finally:
            lessons.notebook.reset(token)

    def text(self) -> str:
        pages = {setting: _written(page) for setting, page in self._pages.items()}
        return json.dumps({"layout": _LAYOUT, "pages": pages}) if pages else ""


def _written(page: Lessons) -> dict[str, Any]:
    return vars(page) | {
        "sites": sorted(page.sites, key=repr),
        "plain": sorted(page.plain),
        "flags": [[sorted(case), sorted(names)] for case, names in page.flags.items()],
    }


def _read(page: dict[str, Any]) -> Lessons:
    return dataclasses.replace(
        Lessons(**page),
        sites={tuple(site) if isinstance(site, list) else site for site in page["sites"]},
        plain=set(page["plain"]),
        flags={frozenset(case): set(names) for case, names in page["flags"]},
    )
