"""`sotto skills improve`: run an improvement in this process, and print its evidence."""

import asyncio
from collections.abc import Iterator
from difflib import unified_diff
from functools import partial
from typing import Any

from django.core.management import BaseCommand, CommandError

from sotto_app.core.codec import make_printable
from sotto_app.core.errors import SottoError
from sotto_app.management.evaluating import INTERRUPTED, NO_VERDICT, run_quietly
from sotto_app.models import Improvement, Skill, Team
from sotto_app.services.access.caps import describe_spending
from sotto_app.services.improvements import jobs
from sotto_app.services.skills.transfer import import_skills_dir
from sotto_app.services.worker.improvement import run_improvement

NO_DRAFT = 1


def improve_skill(command: BaseCommand, name: str, team: str, chosen: dict[str, Any]) -> None:
    import_skills_dir()
    if not (skill := Skill.objects.filter(name=name).first()):
        raise CommandError(f"There is no skill called {name}.", returncode=NO_VERDICT)
    options = jobs.Options("the command line", team_id=_find_team_id(skill, team), **chosen)
    try:
        improvement = jobs.start_improvement(skill, options, reserved=True)
    except SottoError as error:
        raise CommandError(error, returncode=NO_VERDICT) from None
    show_progress = partial(command.stderr.write, style_func=str)
    try:
        asyncio.run(run_quietly(run_improvement(improvement.pk, show_progress, reserved=True)))
    except KeyboardInterrupt:
        jobs.cancel(improvement)
        raise CommandError("Interrupted.", returncode=INTERRUPTED) from None
    improvement.refresh_from_db()
    lines = "\n".join(_describe_improvement(improvement)).splitlines()
    command.stdout.write("\n".join(map(make_printable, lines)))
    if improvement.status != Improvement.Status.COMPLETED:
        raise CommandError("It did not finish.", returncode=NO_VERDICT)
    if not improvement.draft:
        raise CommandError("No draft was made.", returncode=NO_DRAFT)


def _find_team_id(skill: Skill, name: str) -> int | None:
    if not name:
        return None
    if not (team := Team.objects.filter(name=name).first()):
        raise CommandError(f"There is no team called {name}.", returncode=NO_VERDICT)
    if skill.team and skill.team != team:
        message = f"{skill} belongs to {skill.team}, so it learns only from that team."
        raise CommandError(message, returncode=NO_VERDICT)
    return team.pk


def _describe_improvement(improvement: Improvement) -> Iterator[str]:
    yield f"{improvement}: {improvement.finding}\n{improvement.evidence}"
    if error := jobs.find_last_error(improvement):
        yield f"The last error: {error}"
    yield from describe_spending(improvement)
    for edit in improvement.edits:
        verdict = "kept" if edit["is_kept"] else "rejected"
        yield f"\nRound {edit['round']}, {verdict}. {edit['outcome']}"
        parts = [name for name in ("cause", "reason", "rule", "replaces") if edit[name]]
        yield from (f"  {name.capitalize()}: {edit[name]}" for name in parts)
    if held_out := improvement.cases.filter(after__isnull=False):
        yield "\nBefore  After   Held-out case"
        for case in held_out:
            assert case.before and case.after
            yield f"{case.before['verdict']:<8}{case.after['verdict']:<8}{case}"
    if draft := improvement.draft:
        base = improvement.base
        yield ""
        texts = (base.body.splitlines(), draft.body.splitlines())
        yield from unified_diff(*texts, str(base), str(draft), lineterm="")
        yield f"\nSaved as the draft {draft}. Nothing is published: review it in the admin."
    for quote in improvement.quotes:
        yield f"Warning: the draft quotes a user's words: {quote}"
