"""`sotto tune`: find a model's best settings on a test set, and apply them if asked."""

from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from sotto_app.core.codec import make_printable, make_storable
from sotto_app.core.errors import SottoError
from sotto_app.management.arguments import add_spending_cap
from sotto_app.management.evaluating import NO_VERDICT, EvaluatingCommand, lay_out_report
from sotto_app.services.evaluations import tuning
from sotto_app.services.evaluations.report import Report
from sotto_app.services.evaluations.trials import Design
from sotto_app.services.routing.defaults import compute_state, find_model


class Command(EvaluatingCommand):
    help = (
        "Run a test set over the sensible settings for a model, and recommend the cheapest that is "
        "not clearly worse than the best. Exits with 2 if it can recommend none."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--model", required=True)
        add_spending_cap(parser, tuning.DEFAULT_CAP)
        parser.add_argument("--max-cases", type=int, default=tuning.DEFAULT_CASES, metavar="N")
        parser.add_argument(
            "--apply", action="store_true", help="make the recommended setting the model's defaults"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        advice = tuning.build_advice(self.evaluate(options))
        if not (setting := advice.recommended):
            raise CommandError(f"{advice.finding} Nothing was changed.", returncode=NO_VERDICT)
        if setting.is_in_use:
            self.stdout.write("\nThe model has these settings already.")
            return
        if not options["apply"]:
            self.stdout.write(
                "\nNothing was changed. Apply a setting on this evaluation's page in the admin."
            )
            return
        if advice.is_outdated:
            raise CommandError(
                "The model was edited meanwhile. Nothing was changed.", returncode=NO_VERDICT
            )
        try:
            tuning.apply_setting(advice, setting.score.letter, self._state_at_start)
        except SottoError as error:
            raise CommandError(error, returncode=NO_VERDICT) from None
        label = setting.variant.thinking_label
        self.stdout.write(
            "\n" + make_printable(f"The defaults of {advice.model} are now: {label}.")
        )

    def build_design(self, shared: Design, options: dict[str, Any]) -> Design:
        name = make_storable(options["model"])
        self._state_at_start = compute_state(find_model(name))
        return tuning.design_tuning(shared, name, options["max_cases"])

    def format_report(self, report: Report) -> str:
        advice = tuning.build_advice(report)
        findings = [advice.finding, *(f"  {line}" for line in (advice.evidence, advice.note))]
        return lay_out_report(report, [_format_setting(each) for each in advice.settings], findings)


def _format_setting(setting: tuning.Setting) -> str:
    line = f"{setting.score.letter}  {setting.variant.thinking_label}"
    if setting.is_best:
        return f"{line} (best)"
    if setting.is_clearly_worse:
        return f"{line} (clearly worse)"
    return line
