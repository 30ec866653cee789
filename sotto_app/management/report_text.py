"""An evaluation's report as plain text, which reads the same in a terminal and in a CI log."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sotto_app.models import Evaluation
from sotto_app.services.evaluations.report import Report, Row

MOST_ROWS = 20
PLOT_WIDTH, PLOT_STEPS = 48, 10


def report_text(evaluation: Evaluation, report: Report) -> str:
    heads = ["", *report.scores[0].figures]
    sections = [
        [f"{evaluation}, {len(report.rows):,} cases"],
        [f"{score.letter}  {score.label}" for score in report.scores],
        _table([heads, *([s.letter, *s.figures.values()] for s in report.scores)]),
        [line for each in report.differences for line in (each.finding, f"  {each.evidence}")],
        _plot(report),
        _flips(report),
        [*report.notes, *_errors(report)],
    ]
    texts = ("\n".join(map(_inert, lines)) for lines in sections)
    return "\n\n".join(filter(None, texts))


def _inert(line: str) -> str:
    """A model's or an upstream's words must not steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in line).rstrip()


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))


def _plot(report: Report) -> Iterator[str]:
    if len(report.spending) < 2:
        return
    most = max(spent for _, spent in report.spending)
    lines = [[" "] * (PLOT_WIDTH + len(report.spending)) for _ in range(PLOT_STEPS + 1)]
    for score, spent in report.spending:
        line = lines[round((score.rate or 0) * PLOT_STEPS)]
        line[line.index(" ", round(spent / (most or 1) * PLOT_WIDTH))] = score.letter
    yield f"Pass rate against {'cost' if report.is_priced else 'tokens'} for a case"
    for step in range(PLOT_STEPS, -1, -1):
        label = f"{step / PLOT_STEPS:.0%}" if step % 5 == 0 else ""
        yield f"{label:>4} |{''.join(lines[step])}"
    yield f"     +{'-' * (PLOT_WIDTH + 1)}"
    yield f"      0{f'${most:.6f}' if report.is_priced else f'{most:,.0f}':>{PLOT_WIDTH}}"


def _flips(report: Report) -> Iterator[str]:
    def cells(row: Row) -> list[str]:
        return [*(trial.verdict for trial in row.trials), f"{row.number}. {str(row.case)[:60]}"]

    if flipped := report.flipped:
        yield f"Cases that flipped: {len(flipped):,}"
        heads = [*(score.letter for score in report.scores), "Case"]
        yield from _table([heads, *map(cells, flipped[:MOST_ROWS])])
    if len(flipped) > MOST_ROWS:
        yield "The admin has more."


def _errors(report: Report) -> list[str]:
    trials = (trial for row in report.rows for trial in row.trials)
    causes = Counter(t.reason for t in trials if t.reason and not t.is_graded)
    return [f"  {count} x {reason}" for reason, count in causes.most_common(5)]
