"""Where things go in the plot of quality against cost, which a template draws as SVG."""

from dataclasses import dataclass
from math import ceil, floor, log10
from typing import NamedTuple

from sotto_app.services.evaluations.report import Report, Score

LEFT, RIGHT, TOP, BOTTOM = 48, 490, 16, 216
TICKS = 4
LETTER = 14  # the room that one takes


class Tick(NamedTuple):
    at: int
    label: str


class Point(NamedTuple):
    score: Score
    x: int
    y: int
    low: int  # the ends of its interval
    high: int
    letter_x: int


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

    points: list[Point] = []
    for score, spent in report.spending:
        at, (low, high) = (x(spent), y(score.rate or 0)), score.interval
        points.append(Point(score, *at, y(low), y(high), _free_place(*at, points)))
    return Plot(
        "Cost of a case" if report.is_priced else "Tokens for a case (no price is set)",
        [Tick(x(n * step), f"{sign}{n * step:,.{decimals}f}") for n in range(TICKS + 1)],
        [Tick(y(n / TICKS), f"{n / TICKS:.0%}") for n in range(TICKS + 1)],
        points,
    )


def _free_place(x: int, y: int, placed: list[Point]) -> int:
    """Beside its point, toward the middle, and past any letter that is there already."""
    step = LETTER if x < (LEFT + RIGHT) / 2 else -LETTER
    x += step
    while any(abs(x - each.letter_x) < LETTER and abs(y - each.y) < LETTER for each in placed):
        x += step
    return x


def _round_step(least: float) -> float:
    """Rounded up to one significant digit."""
    unit: float = 10 ** floor(log10(least))
    return ceil(least / unit) * unit
