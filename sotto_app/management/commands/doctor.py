import sys
from argparse import ArgumentParser
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import BaseCommand, CommandError
from django.template.defaultfilters import pluralize

from sotto_app.core.codec import make_printable
from sotto_app.core.errors import SottoError
from sotto_app.services.operations.doctor import Finding, check_database, check_installation
from sotto_app.services.operations.model_check import check_model, save_fit

VERDICTS = {True: "yes", False: "no", None: "error"}


class Command(BaseCommand):
    help = "Check the installation, or try one model for real. Exits with 1 on a fault."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("model", nargs="?", metavar="MODEL", help="a name that clients send")
        parser.add_argument("--save", action="store_true", help="save what fits MODEL, unasked")

    def handle(self, *args: Any, model: str | None, save: bool, **options: Any) -> None:
        if model is None and save:
            raise CommandError("--save needs a MODEL.")
        try:
            if model is None:
                self._check_installation()
            else:
                self._check_model(model, save)
        except SottoError as error:
            raise CommandError(error) from None
        except ValidationError as error:
            raise CommandError(" ".join(error.messages)) from None

    def _check_installation(self) -> None:
        faults = 0
        for finding in check_installation():
            self._show(finding)
            faults += finding.level == "fault"
        if faults:
            raise CommandError(f"{faults} fault{pluralize(faults)} found.")
        self.stdout.write("\nNo fault found. To try a model, run `sotto doctor MODEL`.")

    def _show(self, finding: Finding) -> None:
        styles = {"ok": self.style.SUCCESS, "warning": self.style.WARNING}
        level = styles.get(finding.level, self.style.ERROR)(f"{finding.level:<8}")
        self.stdout.write(f"{level} {finding.subject}: {make_printable(finding.detail)}")
        if finding.fix:
            self.stdout.write(f"{'':<8} Fix: {finding.fix}")
        self.stdout.flush()

    def _check_model(self, name: str, save: bool) -> None:
        if (database := check_database()).level == "fault":
            raise CommandError(f"Database: {database.detail} {database.fix}")
        self.stderr.write(f"Sending {name} a few short requests…", style_func=str)
        report = check_model(name)
        for route in report.routes:
            self.stdout.write(f"\n{route.target.model} at {route.target.upstream}")
            for probe in route.probes:
                verdict = VERDICTS[probe.works]
                self.stdout.write(f"  {probe.name:<26}{verdict:<7}{make_printable(probe.detail)}")
        if report.has_fault:
            raise CommandError(report.advice)
        self.stdout.write(f"\n{report.advice}")
        if report.offer and (save or _ask_to_save()):
            save_fit(name, report.offer)
            self.stdout.write("Saved.")
        elif report.offer:
            self.stdout.write("Nothing was saved. To save it, add --save.")


def _ask_to_save() -> bool:
    try:
        return sys.stdin.isatty() and input("Save that? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
