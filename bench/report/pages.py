"""Tables and plots together, with links that lead from a page to the plots."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from bench.errors import UsageError
from bench.names import JOBS
from bench.report import plots, tables
from bench.results import Record


class Report:
    """Without a folder for `figures`, it has no plots."""

    def __init__(self, records: Sequence[Record], default_allocator: Sequence[Record], figures: Path | None) -> None:
        self._tables = tables.sections(records, default_allocator)
        self._plots = {
            name: (figures / plots.file_name(records, name), draw)
            for name, draw in plots.figures(records).items()
            if figures
        }

    def sections(self, folder: Path) -> dict[str, str]:
        """Every piece by its marker's name, for a page in `folder`."""
        found = {}
        for name, text in self._tables.items():
            found[name] = text
            if name in (*JOBS, "sweeps"):
                link = quote(os.path.relpath(self._plots[name][0], folder)) if name in self._plots else ""
                found[f"{name} plot"] = link and f"![{name}: time over a plain step]({link})"
        return found

    def markdown(self, folder: Path) -> str:
        return tables.joined(self.sections(folder))

    def save_plots(self) -> None:
        for path, draw in self._plots.values():
            try:
                plots.save(draw(), path)
            except OSError as error:
                raise UsageError(f"{path}: cannot be written: {error.strerror}") from error
