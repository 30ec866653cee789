"""The comparison as Markdown tables and as a plot."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from matplotlib.figure import Figure

UPSTREAM, LITELLM, PORTKEY = "Upstream alone", "LiteLLM", "Portkey"
DEFAULT, NO_SKILLS = "Sotto", "Sotto, no skills"
COLOURS = {
    UPSTREAM: "#d8dbe1",
    LITELLM: "#6b7280",
    PORTKEY: "#9ca3af",
    DEFAULT: "#7c3aed",
    NO_SKILLS: "#c4b5fd",
}


@dataclass(frozen=True)
class Row:
    title: str
    values: dict[str, list[float]]  # by server, one for each round
    targets: dict[str, float]  # by server, as a ratio to LiteLLM
    higher_is_better: bool = False

    def format_ratio(self, name: str, peer: str) -> str:
        """Return the median of the rounds' ratios, with their range."""
        if peer not in self.values:
            return ""
        ratios = self._list_ratios(name, peer)
        spread = f" ({min(ratios):.2g} to {max(ratios):.2g})" if len(ratios) > 1 else ""
        return f"**{median(ratios):.2g}**{spread}"

    def format_target(self, name: str) -> str:
        if name not in self.targets:
            return ""
        ratio, target = median(self._list_ratios(name, LITELLM)), self.targets[name]
        is_met = ratio >= target if self.higher_is_better else ratio <= target
        return f"{target:g}: {'met' if is_met else 'missed'}"

    def _list_ratios(self, name: str, peer: str) -> list[float]:
        return [a / b for a, b in zip(self.values[name], self.values[peer], strict=True)]


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_table(headings: list[str], lines: list[list[str]]) -> str:
    lines = [["", *headings], ["---", *["--:"] * len(headings)], *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_figures(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        values = [_format_number(median(row.values[n])) if n in row.values else "" for n in COLOURS]
        lines.append([row.title, *values])
    return _format_table(list(COLOURS), lines)


def format_ratios(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        cells = [row.title.removesuffix(", ms").removesuffix(", µs").removesuffix(", MB")]
        for name in (DEFAULT, NO_SKILLS):
            cells += [row.format_ratio(name, LITELLM), row.format_target(name)]
        lines.append([*cells, row.format_ratio(DEFAULT, PORTKEY)])
    headings = ["Sotto ÷ LiteLLM", "Target", "No skills ÷ LiteLLM", "Target", "Sotto ÷ Portkey"]
    return _format_table(headings, lines)


def save_plot(rows: list[Row], file: Path) -> None:
    figure = Figure(figsize=(10, 1.5 * ((len(rows) + 1) // 2)), layout="constrained")
    for place, row in enumerate(rows, 1):
        axes = figure.add_subplot((len(rows) + 1) // 2, 2, place)
        names = [name for name in COLOURS if name in row.values]
        values = [median(row.values[name]) for name in names]
        bars = axes.barh(names, values, color=[COLOURS[name] for name in names])
        axes.bar_label(bars, list(map(_format_number, values)), padding=4)
        axes.set_title(row.title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.15 * max(values)), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=90)


def describe_hardware() -> str:
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    named = re.search(r"model name\s*: (.*)", described)
    processor = named[1] if named else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    python = platform.python_version()
    return f"{os.cpu_count()} cores ({processor}), {memory:.0f} GB, Python {python}."
