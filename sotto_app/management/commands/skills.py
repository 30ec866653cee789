from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, call_command

from sotto_app.core.codec import make_storable
from sotto_app.core.errors import SottoError
from sotto_app.management.arguments import add_spending_cap
from sotto_app.models import Improvement, SkillSource, SkillVersion
from sotto_app.services.skills import sources, transfer
from sotto_app.services.skills.editing import Author, Conflict
from sotto_app.services.skills.transfer import UnknownSkills, export_versions, find_versions
from sotto_app.services.skills.trials import get_matcher_status, try_request
from sotto_app.skills.bundle import read_path
from sotto_app.skills.export import export_folders, export_zip

MODEL_SECONDS = 600


class Command(BaseCommand):
    help = "Import, export, sync and improve skills, or see which of them a request would fire."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        bring = actions.add_parser("import", help="import a SKILL.md, a folder or a zip")
        bring.add_argument("paths", nargs="+", type=Path, metavar="PATH")
        bring.add_argument("--dry-run", action="store_true", help="only say what would happen")
        write = actions.add_parser("export", help="write one standard folder for each skill")
        write.add_argument("destination", type=Path, help="a folder, or a name ending in .zip")
        write.add_argument("names", nargs="*", metavar="NAME", help="default: every skill")
        write.add_argument("--replace", action="store_true", help="replace what is there")
        sync = actions.add_parser("sync", help="sync skills from their git sources")
        sync.add_argument("names", nargs="*", metavar="NAME", help="default: every source")
        match = actions.add_parser("match", help="rank the skills for a request")
        match.add_argument("words", nargs="+", metavar="TEXT")
        match.add_argument("--model", help="leave out the skills that this model cannot have")
        improve = actions.add_parser("improve", help="draft a better text from the bad answers")
        improve.add_argument("name", metavar="NAME")
        improve.add_argument("--model", default="", help="default: that of most bad answers")
        improve.add_argument("--proposer", default="", metavar="MODEL", help="default: the model")
        improve.add_argument("--judge", default="", metavar="MODEL", help="default: the proposer")
        improve.add_argument("--rounds", type=int, default=Improvement.DEFAULT_ROUNDS, metavar="N")
        add_spending_cap(improve, Improvement.DEFAULT_SPENDING_CAP)
        improve.add_argument("--team", default="", help="whose runs, if the skill is everyone's")

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        try:
            getattr(self, f"_{action}")(**options)
        except (Conflict, UnknownSkills, OSError) as error:
            raise CommandError(error) from None

    def _import(self, paths: list[Path], dry_run: bool, **options: Any) -> None:
        author = Author("the command line", SkillVersion.Source.IMPORT)
        refused = 0
        for path in paths:
            bundle = read_path(path, transfer.get_import_limits())
            report = transfer.preview(bundle) if dry_run else transfer.import_bundle(bundle, author)
            for change in report.changes:
                fields = f" ({', '.join(change.fields)})" if change.fields else ""
                self.stdout.write(f"{change.action:<10}{change.version.name}{fields}")
            for problem in report.problems:
                self.stderr.write(str(problem))
                refused += problem.refused
            note = "; nothing was saved" if dry_run else ""
            self.stdout.write(f"{path}: {report.summary}{note}")
        if refused:
            raise CommandError("Not everything could be read. The lines above say why.")

    def _export(self, destination: Path, names: list[str], replace: bool, **options: Any) -> None:
        skills = list(export_versions(find_versions(names)))
        try:
            if destination.suffix.lower() == ".zip":
                with destination.open("wb" if replace else "xb") as file:
                    file.write(export_zip(skills))
            else:
                export_folders(skills, destination, replace=replace)
        except FileExistsError as error:
            raise CommandError(f"{error} To overwrite it, add --replace.") from None
        self.stdout.write(f"{destination}: {len(skills)} exported")

    def _sync(self, names: list[str], **options: Any) -> None:
        known = {source.name: source for source in SkillSource.objects.all()}
        if unknown := set(names) - known.keys():
            raise CommandError(f"There is no skill source called {', '.join(sorted(unknown))}.")
        if not known:
            self.stdout.write("There is no skill source. Add one in the admin.")
        failed = False
        for name in names or known:
            try:
                report = sources.sync_now(known[name])
            except SottoError as error:
                self.stderr.write(f"{name}: {error}")
                failed = True
                continue
            for problem in report.problems:
                self.stderr.write(f"{name}: {problem}")
            self.stdout.write(f"{name}: {report.summary}")
        if failed:
            raise CommandError("Not every source could be synced. The lines above say why.")

    def _match(self, words: list[str], model: str | None, **options: Any) -> None:
        self.stderr.write(get_matcher_status(MODEL_SECONDS).message, style_func=str)
        matches = try_request(" ".join(words), model=model).matches
        for match in matches:
            verdict = "fires" if match.fired else "-"
            self.stdout.write(f"{verdict:<6}{match.score:.2f}  {match.skill.name}: {match.reason}")
        if not any(match.fired for match in matches):
            self.stdout.write("No skill would fire.")

    def _improve(self, name: str, team: str, **options: Any) -> None:
        from sotto_app.management.improving import improve_skill  # It loads much of the worker.

        models = {key: make_storable(options[key]) for key in ("model", "proposer", "judge")}
        limits = {key: options[key] for key in ("rounds", "spending_cap")}
        improve_skill(self, make_storable(name), make_storable(team), models | limits)
