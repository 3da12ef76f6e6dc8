"""Records as PNG files: a chart for each job, and one figure of all sweeps."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from bench import names
from bench.report import records as query
from bench.results import Record

# A tool's modes share a hue.
_COLOURS = {
    names.PSG: "#0b4f9e",
    names.PSG_TRITON: "#3d8bd4",
    names.PSG_TORCH: "#79c4e8",
    names.PSG_VMAP: "#b3cde8",
    names.LOOP: "#8c8c8c",
    names.FUNC: "#1b7f4d",
    names.FUNC_ADAPTED: "#66b884",
    names.FUNC_COMPILED: "#b5cf4f",
    names.EXPANDED: "#a06bb5",
    names.HOOKS: "#cf4a1c",
    names.GHOST: "#f2a65a",
}
_MARKERS = dict(zip(_COLOURS, "o^vP.sDXp<>", strict=True))
_RATIO = "time over a plain step"
_PANELS_IN_A_ROW = 4


def figures(records: Sequence[Record]) -> dict[str, Any]:
    """For each plot that has something to show, by its job's name or "sweeps", a function that draws it."""
    jobs = query.by_job(query.unswept(records))
    found = {job: partial(_bars, job, group) for job, group in jobs.items() if query.contenders(group, "ratio")}
    swept = [record for record in records if record.get("sweep")]
    return found | ({"sweeps": partial(_sweeps, swept)} if query.contenders(swept, "ratio") else {})


def file_name(records: Sequence[Record], name: str) -> str:
    """A GPU's plots can share a folder with a CPU's."""
    on_gpu = any(record["environment"]["device"] == "cuda" for record in records)
    return f"bench-{'gpu-' * on_gpu}{name.replace('_', '-')}.png"


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_file = path.with_name(f"{path.name}.partial")
    figure.savefig(partial_file, format="png", dpi=110, metadata={"Software": None})
    os.replace(partial_file, path)


def _bars(job: str, records: Sequence[Record]) -> Figure:
    """Bars grow from 1, the plain step, since a log scale has no zero."""
    columns = query.contenders(records, "ratio")
    figure = Figure(figsize=(max(7, 1 + 0.13 * len(records) * (len(columns) + 1)), 4.2), layout="constrained")
    axes, width = figure.subplots(), 1 / (len(columns) + 1.5)
    for column, name in enumerate(columns):
        places = [row + (column - (len(columns) - 1) / 2) * width for row in range(len(records))]
        ratios = [query.figure(record, name, "ratio") for record in records]
        heights = [math.nan if ratio is None else ratio - 1 for ratio in ratios]
        axes.bar(places, heights, width, bottom=1, color=_COLOURS.get(name), label=name)
        for place, ratio, record in zip(places, ratios, records, strict=True):
            text = f"{ratio:.2f}" if ratio and name == names.PSG else ""
            if ratio is None and name in record["contenders"]:
                text = record["contenders"][name]["status"]
            style: dict[str, Any] = {
                "rotation": 90,
                "ha": "center",
                "va": "bottom",
                "size": 7,
                "color": _COLOURS.get(name),
            }
            axes.annotate(text, (place, max(1, ratio or 1)), (0, 3), textcoords="offset points", **style)
    axes.set_xticks(range(len(records)), [query.label(record).replace(" ", "\n") for record in records])
    axes.set(xlim=(-0.55, len(records) - 0.45), ylabel=_RATIO, title=f"{job}, on {_processors(records)}")
    _ratio_axis(axes)
    figure.legend(loc="outside lower center", ncols=min(5, len(columns)), frameon=False)
    return figure


def _sweeps(records: Sequence[Record]) -> Figure:
    panels = query.sweeps(records)
    across = min(len(query.grouped(records, lambda record: record["sweep"]["name"])), _PANELS_IN_A_ROW)
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(max(7, 3.3 * across), 1 + 2.8 * down), layout="constrained")
    lines = {}
    for number, ((sweep, dtype, job), points) in enumerate(panels.items(), 1):
        axes, values = figure.add_subplot(down, across, number), [query.swept_value(point) for point in points]
        for name in query.contenders(points, "ratio"):
            ratios = [query.figure(point, name, "ratio") or math.nan for point in points]
            weight = {"linewidth": 2.4, "zorder": 3} if name == names.PSG else {"linewidth": 1.2}
            style: dict[str, Any] = {
                "color": _COLOURS.get(name),
                "marker": _MARKERS.get(name),
                "markersize": 4,
                **weight,
            }
            (lines[name],) = axes.plot(values, ratios, **style)
        axes.set_xscale("log", base=2)
        axes.set_xticks(values, [str(value) for value in values])
        axes.set_title(f"{sweep}{f', {dtype}' * (dtype != names.FLOAT32)}: {job}", size=10)
        axes.set(xlabel=query.swept_axis(points[0]), ylabel=_RATIO if (number - 1) % across == 0 else "")
        _ratio_axis(axes)
    order = query.contenders(records, "ratio")
    figure.legend([lines[name] for name in order], order, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Sweeps, on {_processors(records)}")
    return figure


def _ratio_axis(axes: Any) -> None:
    axes.set_yscale("log")
    axes.axhline(1, color="black", linewidth=0.8)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.95), max(high, 2.1))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high < 12 * low else (1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", color="#e3e3e3")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _processors(records: Sequence[Record]) -> str:
    return " and ".join(dict.fromkeys(record["environment"]["processor"] for record in records))
