"""The comparison as a Markdown table and as a plot."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from matplotlib.figure import Figure

FLOOR, PEER, SOTTO = "Upstream alone", "LiteLLM", "Sotto"
COLOURS = {FLOOR: "#c4c8d0", PEER: "#6b7280", SOTTO: "#7c3aed"}


@dataclass(frozen=True)
class Row:
    title: str
    values: dict[str, list[float]]  # by server, one for each round
    target: float
    higher_is_better: bool = False

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.values[SOTTO], self.values[PEER], strict=True)]

    @property
    def is_met(self) -> bool:
        ratio = median(self.ratios)
        return ratio >= self.target if self.higher_is_better else ratio <= self.target


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: list[Row]) -> str:
    lines = [
        ["", *COLOURS, "Sotto ÷ LiteLLM", "Range of rounds", "Target"],
        ["---", *["--:"] * 5, "---"],
    ]
    for row in rows:
        values = [_number(median(row.values[n])) if n in row.values else "" for n in COLOURS]
        spread = f"{min(row.ratios):.2g} to {max(row.ratios):.2g}" if len(row.ratios) > 1 else ""
        bound = "at least" if row.higher_is_better else "at most"
        target = f"{bound} {row.target:g}: {'met' if row.is_met else 'missed'}"
        lines.append([row.title, *values, f"**{median(row.ratios):.2g}**", spread, target])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(rows: list[Row], file: Path) -> None:
    figure = Figure(figsize=(10, 1.3 * ((len(rows) + 1) // 2)), layout="constrained")
    for place, row in enumerate(rows, 1):
        axes = figure.add_subplot((len(rows) + 1) // 2, 2, place)
        names, values = list(row.values), [median(each) for each in row.values.values()]
        bars = axes.barh(names, values, color=[COLOURS[name] for name in names])
        axes.bar_label(bars, list(map(_number, values)), padding=4)
        axes.set_title(row.title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.15 * max(values)), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=90)


def hardware() -> str:
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    named = re.search(r"model name\s*: (.*)", described)
    processor = named[1] if named else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    python = platform.python_version()
    return f"{os.cpu_count()} cores ({processor}), {memory:.0f} GB, Python {python}."
