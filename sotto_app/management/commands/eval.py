"""`sotto eval`: run a test set, and print its report."""

from argparse import ArgumentParser
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from django.core.management import CommandError

from sotto_app.core.codec import make_storable
from sotto_app.core.thinking import EFFORTS, MAX_SAMPLES, list_modes
from sotto_app.management.arguments import add_spending_cap
from sotto_app.management.evaluating import (
    NO_VERDICT,
    EvaluatingCommand,
    format_table,
    lay_out_report,
)
from sotto_app.services.evaluations.report import Report, Row
from sotto_app.services.evaluations.trials import (
    Design,
    combine_variants,
)

REGRESSION = 1
MAX_ROWS = 20


class Command(EvaluatingCommand):
    help = (
        "Run a test set over every combination of the options, and compare each with the first. "
        "Exits with 1 on a regression, and with 2 if some case got no verdict."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        def add_list_option(name: str, **more: Any) -> None:
            parser.add_argument(name, action="extend", nargs="+", default=[], **more)

        super().add_arguments(parser)
        add_list_option("--model", required=True)
        add_list_option("--effort", choices=EFFORTS)
        add_list_option("--skills", help="each is none, auto, NAME or NAME@VERSION; a,b gives both")
        add_list_option("--samples", type=int, choices=range(1, MAX_SAMPLES + 1), metavar="N")
        parser.add_argument("--plain", action="store_true", help="begin with no thinking or skills")
        parser.add_argument("--mode", choices=list_modes(), default="")
        add_spending_cap(parser)
        parser.add_argument(
            "--min-rate", type=float, metavar="PERCENT", help="exit 1 if the last variant is lower"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        _check_results(self.evaluate(options), options["min_rate"])

    def build_design(self, shared: Design, options: dict[str, Any]) -> Design:
        models = [make_storable(model) for model in options["model"]]
        choices = (options[name] for name in ("effort", "skills", "samples", "mode", "plain"))
        variants = combine_variants(models, *choices)
        return replace(shared, variants=variants)

    def format_report(self, report: Report) -> str:
        labels = [f"{score.letter}  {score.label}" for score in report.scores]
        findings = [
            line for each in report.differences for line in (each.finding, f"  {each.evidence}")
        ]
        return lay_out_report(report, labels, findings, _format_flips(report))


def _check_results(report: Report, min_rate: float | None) -> None:
    if worse := [each.finding for each in report.differences if each.is_regression]:
        raise CommandError(" ".join(worse), returncode=REGRESSION)
    last = report.scores[-1]
    if min_rate is not None and 100 * last.passed < min_rate * last.total:
        message = f"{last.letter} passed fewer than {min_rate:g}% of the cases."
        raise CommandError(message, returncode=REGRESSION)
    if report.with_errors or report.pending or report.left_out:
        raise CommandError("Some runs got no verdict.", returncode=NO_VERDICT)


def _format_flips(report: Report) -> Iterator[str]:
    def cells(row: Row) -> list[str]:
        return [*(trial.verdict for trial in row.trials), f"{row.number}. {str(row.case)[:60]}"]

    if flipped := report.flipped:
        yield f"Cases that flipped: {len(flipped):,}"
        heads = [*(score.letter for score in report.scores), "Case"]
        yield from format_table([heads, *map(cells, flipped[:MAX_ROWS])])
    if len(flipped) > MAX_ROWS:
        yield "The admin has more."
