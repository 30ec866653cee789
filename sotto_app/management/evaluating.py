"""What `sotto eval` and `sotto tune` share: running an evaluation here, and printing its report."""

import asyncio
import logging
import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, call_command
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.prompt import Confirm

from sotto_app.core.codec import make_printable, make_storable
from sotto_app.core.errors import SottoError
from sotto_app.models import Case, Evaluation, TestSet
from sotto_app.services.evaluations.case_files import MAX_FILE_BYTES, UnreadableCases, read_cases
from sotto_app.services.evaluations.report import Report, build_report
from sotto_app.services.evaluations.trials import (
    DEFAULT_CONCURRENCY,
    Design,
    cancel_evaluation,
    describe_cost,
    format_count,
    start_evaluation,
)
from sotto_app.services.platform import metrics
from sotto_app.services.routing import upstreams
from sotto_app.services.skills.transfer import import_skills_dir
from sotto_app.services.worker.evaluation import run_evaluation

NO_VERDICT, INTERRUPTED = 2, 130


class EvaluatingCommand(BaseCommand):
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "cases", metavar="SET", help="a CSV or JSON Lines file, or a set's name"
        )
        parser.add_argument("--judge", default="", metavar="MODEL", help="default: the first model")
        parser.add_argument("--temperature", type=float)
        parser.add_argument("--max-tokens", type=int, metavar="N", help="for each answer")
        parser.add_argument("--concurrency", type=int, default=DEFAULT_CONCURRENCY, metavar="N")

    def build_design(self, shared: Design, options: dict[str, Any]) -> Design:
        """Add the variants to what the shared options say."""
        raise NotImplementedError

    def format_report(self, report: Report) -> str:
        raise NotImplementedError

    def evaluate(self, options: dict[str, Any]) -> Report:
        """Run the evaluation in this process, and print its report."""
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        import_skills_dir()
        try:
            design = self.build_design(_read_shared_options(options), options)
            if cost := describe_cost(design):
                self.stderr.write(make_printable(cost), style_func=str)
                if sys.stdin.isatty() and not Confirm.ask(
                    "Start it?", console=Console(stderr=True)
                ):
                    raise CommandError("Nothing was started.", returncode=NO_VERDICT)
            evaluation = start_evaluation(design, reserved=True)
        except (SottoError, UnreadableCases, OSError) as error:
            raise CommandError(error, returncode=NO_VERDICT) from None
        try:
            asyncio.run(_run_with_progress(evaluation))
        except KeyboardInterrupt:
            cancel_evaluation(evaluation)
            self.stdout.write(self.format_report(build_report(evaluation)))
            raise CommandError("Interrupted.", returncode=INTERRUPTED) from None
        report = build_report(evaluation)
        self.stdout.write(self.format_report(report))
        return report


def _read_shared_options(options: dict[str, Any]) -> Design:
    name, test_set, cases = _load_cases(options["cases"])
    given = {name: options[name] for name in ("temperature", "max_tokens")}
    return Design(
        name,
        cases,
        (),
        test_set,
        {name: value for name, value in given.items() if value is not None},
        make_storable(options["judge"]),
        options["concurrency"],
        spending_cap=options["spending_cap"],
    )


def _load_cases(name: str) -> tuple[str, TestSet | None, list[Case]]:
    path = Path(name)
    if not path.is_file() and (
        test_set := TestSet.objects.filter(name=make_storable(name)).first()
    ):
        return name, test_set, list(test_set.cases.all())
    if not path.exists():
        raise UnreadableCases(f"There is no file or test set named '{name}'.")
    with path.open("rb") as file:
        read = read_cases(file.read(MAX_FILE_BYTES + 1))
    if read.skipped:
        Console(stderr=True).print(read.describe_skipped(), highlight=False)
    return path.name, None, read.cases


async def _run_with_progress(evaluation: Evaluation) -> None:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Runs", total=len(evaluation.cases) * len(evaluation.variants))
        await run_quietly(run_evaluation(evaluation.pk, lambda: bar.advance(task), reserved=True))


async def run_quietly(job: Awaitable[None]) -> None:
    """Run a job that calls models in this process, and close its connections."""
    logging.disable(logging.INFO)  # A line for each run would bury the report.
    try:
        async with metrics.flush_periodically():
            await job
    finally:
        logging.disable(logging.NOTSET)
        await upstreams.close()


PLOT_WIDTH, PLOT_STEPS = 48, 10


def lay_out_report(
    report: Report, labels: list[str], findings: list[str], cases: Iterable[str] = ()
) -> str:
    """Return a report as plain text, which reads the same in a terminal and in a CI log."""
    heads = ["", *report.scores[0].figures]
    sections = [
        [f"{report.evaluation}, {format_count(len(report.rows), 'case')}"],
        labels,
        format_table([heads, *([s.letter, *s.figures.values()] for s in report.scores)]),
        findings,
        _format_plot(report),
        cases,
        [*report.notes, *_format_errors(report)],
    ]
    texts = ("\n".join(map(make_printable, lines)) for lines in sections)
    return "\n\n".join(filter(None, texts))


def format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))


def _format_plot(report: Report) -> Iterator[str]:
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


def _format_errors(report: Report) -> list[str]:
    trials = (trial for row in report.rows for trial in row.trials)
    causes = Counter(t.reason for t in trials if t.reason and not t.is_graded)
    return [f"  {count} x {reason}" for reason, count in causes.most_common(5)]
