import asyncio
import logging
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, call_command
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from sotto_app.core.errors import SottoError
from sotto_app.core.thinking import EFFORTS, MODES, MOST_SAMPLES
from sotto_app.management.report_text import report_text
from sotto_app.models import Case, Evaluation, TestSet
from sotto_app.models.fields import storable
from sotto_app.services.evaluations import case_files, leases, variants
from sotto_app.services.evaluations.report import Report, report_of
from sotto_app.services.evaluations.running import work_on
from sotto_app.services.evaluations.starting import USUAL_AT_ONCE, Design, start
from sotto_app.services.gateway import upstreams
from sotto_app.services.skills.importing import import_skills_dir

REGRESSION, NO_VERDICT, INTERRUPTED = 1, 2, 130


class Command(BaseCommand):
    help = (
        "Run a test set over every combination of the options, and compare each with the first. "
        "Exits with 1 on a regression, and with 2 if some case got no verdict."
    )
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        def several(name: str, **more: Any) -> None:
            parser.add_argument(name, action="extend", nargs="+", default=[], **more)

        parser.add_argument(
            "cases", metavar="SET", help="a CSV or JSON Lines file, or a set's name"
        )
        several("--model", required=True)
        several("--effort", choices=EFFORTS)
        several("--skills", help="each is none, auto, NAME or NAME@VERSION; a,b gives both")
        several("--samples", type=int, choices=range(1, MOST_SAMPLES + 1), metavar="N")
        parser.add_argument("--plain", action="store_true", help="begin with no thinking or skills")
        parser.add_argument("--mode", choices=MODES, default="")
        parser.add_argument("--judge", default="", metavar="MODEL", help="default: the first model")
        parser.add_argument("--temperature", type=float)
        parser.add_argument("--max-tokens", type=int, metavar="N", help="for each answer")
        parser.add_argument("--concurrency", type=int, default=USUAL_AT_ONCE, metavar="N")
        parser.add_argument(
            "--min-rate", type=float, metavar="PERCENT", help="exit 1 if the last variant is lower"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        import_skills_dir()
        try:
            evaluation = start(_design(options), reserved=True)
        except (SottoError, case_files.UnreadableCases, OSError) as error:
            raise CommandError(error, returncode=NO_VERDICT) from None
        try:
            asyncio.run(_work(evaluation))
        except KeyboardInterrupt:
            leases.cancel(evaluation)
            self.stdout.write(report_text(evaluation, report_of(evaluation)))
            raise CommandError("Interrupted.", returncode=INTERRUPTED) from None
        report = report_of(evaluation)
        self.stdout.write(report_text(evaluation, report))
        _hold_to_standard(report, options["min_rate"])


def _design(options: dict[str, Any]) -> Design:
    name, test_set, cases = _cases(options["cases"])
    models = [storable(model) for model in options["model"]]
    ways = (options[name] for name in ("effort", "skills", "samples", "mode", "plain"))
    given = {name: options[name] for name in ("temperature", "max_tokens")}
    return Design(
        name,
        cases,
        variants.combine(models, *ways),
        test_set,
        {name: value for name, value in given.items() if value is not None},
        storable(options["judge"]),
        options["concurrency"],
    )


def _cases(name: str) -> tuple[str, TestSet | None, list[Case]]:
    path = Path(name)
    if not path.is_file() and (test_set := TestSet.objects.filter(name=storable(name)).first()):
        return name, test_set, list(test_set.cases.all())
    if not path.exists():
        raise case_files.UnreadableCases(f"There is no file or test set named '{name}'.")
    with path.open("rb") as file:
        return path.name, None, case_files.read_cases(file.read(case_files.LARGEST_FILE + 1))


async def _work(evaluation: Evaluation) -> None:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Runs", total=len(evaluation.cases) * len(evaluation.variants))
        logging.disable(logging.INFO)  # A line for each run would bury the report.
        try:
            await work_on(evaluation.pk, lambda: bar.advance(task))
        finally:
            logging.disable(logging.NOTSET)
            await upstreams.close()


def _hold_to_standard(report: Report, least_rate: float | None) -> None:
    if worse := [each.finding for each in report.differences if each.is_regression]:
        raise CommandError(" ".join(worse), returncode=REGRESSION)
    if report.with_errors or report.pending:
        raise CommandError("Some runs got no verdict.", returncode=NO_VERDICT)
    last = report.scores[-1]
    if least_rate is not None and 100 * last.passed < least_rate * last.graded:
        message = f"{last.letter} passed fewer than {least_rate:g}% of the cases."
        raise CommandError(message, returncode=REGRESSION)
