"""Where things go in the plot of quality against cost, which a template draws as SVG."""

from dataclasses import dataclass
from math import ceil, floor, log10
from typing import NamedTuple

from sotto_app.services.evaluations.report import Report, Score

LEFT, RIGHT, TOP, BOTTOM = 48, 490, 16, 216
TICKS = 4


class Tick(NamedTuple):
    at: int
    label: str


class Point(NamedTuple):
    score: Score
    x: int
    y: int
    low: int  # the ends of its interval
    high: int


@dataclass(frozen=True, slots=True)
class Plot:
    unit: str
    across: list[Tick]
    up: list[Tick]
    points: list[Point]


def plot_of(report: Report) -> Plot | None:
    if not report.spending:
        return None
    step = _round_step(max(spent for _, spent in report.spending) / TICKS or 1)
    decimals, sign = max(0, -floor(log10(step))), "$" if report.is_priced else ""

    def x(spent: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * spent / (step * TICKS))

    def y(rate: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * rate)

    return Plot(
        "Cost of a case" if report.is_priced else "Tokens for a case (no price is set)",
        [Tick(x(n * step), f"{sign}{n * step:,.{decimals}f}") for n in range(TICKS + 1)],
        [Tick(y(n / TICKS), f"{n / TICKS:.0%}") for n in range(TICKS + 1)],
        [Point(s, x(spent), y(s.rate or 0), *map(y, s.interval)) for s, spent in report.spending],
    )


def _round_step(least: float) -> float:
    """Rounded up to one significant digit."""
    unit: float = 10 ** floor(log10(least))
    return ceil(least / unit) * unit
