"""Charts as plain figures. A template draws them, so they need no script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sotto_app.services.review.overview import Traffic
from sotto_app.services.review.spending import Spent
from sotto_app.services.review.tallies import Sums
from sotto_app.templatetags.review import dollars, figure, seconds

COLOURS = 5  # The names after these share one more.
THINNEST = 0.6  # percent


class Piece(NamedTuple):
    """Part of a bar, in percent of the chart."""

    kind: str
    start: float
    size: float


class Row(NamedTuple):
    spent: Spent
    time: Piece
    tokens: list[Piece]


def spending_chart(calls: Sequence[Spent]) -> list[Row]:
    longest = max((call.start + call.seconds for call in calls), default=0) or 1
    most = max((call.usage.total for call in calls), default=0) or 1
    rows = []
    for call in calls:
        size, usage = max(THINNEST, 100 * call.seconds / longest), call.usage
        time = Piece(
            call.kind, round(min(100 * call.start / longest, 100 - size), 2), round(size, 2)
        )
        counts = (usage.prompt, usage.reasoning, usage.completion - usage.reasoning)
        rows.append(Row(call, time, _stacked(("read", "thought", "written"), counts, most)))
    return rows


def _stacked(kinds: Sequence[str], values: Sequence[float], most: float) -> list[Piece]:
    pieces, start = [], 0.0
    for kind, value in zip(kinds, values, strict=True):
        if value > 0:
            pieces.append(Piece(kind, round(start, 2), round(100 * value / most, 2)))
            start += 100 * value / most
    return pieces


class Column(NamedTuple):
    when: str
    label: str
    pieces: list[Piece]


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    headline: str
    note: str
    top: str
    columns: list[Column]
    is_stacked: bool


class Measure(NamedTuple):
    title: str
    read: Callable[[Sums], float | None]
    show: Callable[[float | None], str]
    note: Callable[[Sums], str]
    is_stacked: bool = True


def _each(value: float | None, sums: Sums) -> float:
    return (value or 0) / (sums.runs or 1)


MEASURES = (
    Measure("Runs", lambda s: s.runs, figure, lambda s: ""),
    Measure("Errors", lambda s: s.failures, figure, lambda s: f"{s.failure_percent:.1f}% of runs"),
    Measure("Typical time", lambda s: s.median_seconds, seconds, lambda s: "half take less", False),
    Measure("Slow time", lambda s: s.slow_seconds, seconds, lambda s: "19 in 20 take less", False),
    Measure("Tokens", lambda s: s.tokens, figure, lambda s: f"{figure(_each(s.tokens, s))} a run"),
    Measure(
        "Cost",
        lambda s: s.cost,
        dollars,
        lambda s: "no model has prices" if s.cost is None else f"{dollars(_each(s.cost, s))} a run",
    ),
)


def traffic_charts(traffic: Traffic, subject: str) -> list[Chart]:
    """A colour for each of the busiest models or skills."""
    names = list(traffic.totals[subject])
    cells = {start: [Sums() for _ in names[: COLOURS + 1]] for start in traffic.starts}
    for rank, name in enumerate(names):
        for start, tally in traffic.series[subject, name].items():
            if start in cells:
                cells[start][min(rank, COLOURS)].add(tally)
    return [_chart(measure, cells, traffic.total) for measure in MEASURES]


def legend_of(names: list[str]) -> list[str]:
    return [*names[:COLOURS], "Others"] if len(names) > COLOURS + 1 else names


def _chart(measure: Measure, cells: dict[datetime, list[Sums]], total: Sums) -> Chart:
    values = {start: [measure.read(sums) or 0 for sums in row] for start, row in cells.items()}
    heights = {
        at: sum(row) if measure.is_stacked else max(row, default=0) for at, row in values.items()
    }
    top = max(heights.values())
    by_hour = any(start.hour for start in cells)
    columns = []
    for start, row in values.items():
        pieces = _stacked([f"colour-{rank}" for rank in range(len(row))], row, top)
        if not measure.is_stacked:  # Times do not add up, so each is a mark at its own height.
            pieces = [Piece(piece.kind, piece.size, 0) for piece in pieces]
        when = f"{start.day} {start:%b}" + f", {start:%H:%M}" * by_hour
        columns.append(Column(when, measure.show(heights[start]), pieces))
    headline, scale = measure.show(measure.read(total)), measure.show(top) if top else ""
    return Chart(measure.title, headline, measure.note(total), scale, columns, measure.is_stacked)
