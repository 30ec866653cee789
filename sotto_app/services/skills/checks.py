"""The rules that a save is held to."""

from dataclasses import replace

from django.conf import settings

from sotto_app.models import SkillVersion
from sotto_app.services.skills.reading import as_skill
from sotto_app.skills.problems import size_in_words
from sotto_app.skills.rules import Finding, check_skill
from sotto_app.skills.skill_file import parse_skill, render_skill


class Invalid(Exception):
    def __init__(self, *findings: Finding) -> None:
        super().__init__(" ".join(finding.message for finding in findings))
        self.findings = findings


def findings_for(version: SkillVersion, before: SkillVersion | None) -> list[Finding]:
    """Imports keep skills that break a rule, so an edit is refused only for what it changes."""
    skill = replace(as_skill(version), files=dict.fromkeys(version.files, b""))

    def is_excused(field: str) -> bool:
        if field == "description" and not skill.description:
            return not skill.needs_description
        unchanged = before is not None and getattr(before, field) == getattr(version, field)
        return unchanged or field == "frontmatter"

    findings = [replace(f, advice=f.advice or is_excused(f.field)) for f in check_skill(skill)]
    return findings if any(not f.advice for f in findings) else findings + _unportable(version)


def require_valid(version: SkillVersion, before: SkillVersion | None) -> None:
    if broken := [finding for finding in findings_for(version, before) if not finding.advice]:
        raise Invalid(*broken)


def _unportable(version: SkillVersion) -> list[Finding]:
    """Whatever can be saved must also survive export and import."""
    limit = settings.SOTTO_MAX_SKILL_BYTES
    texts = (version.body, *version.keywords, *version.examples, *version.counter_examples)
    if sum(map(len, texts)) > limit or len(file := _file_of(version)) > limit:
        message = f"The skill is over the limit of {size_in_words(limit)} (SOTTO_MAX_SKILL_BYTES)."
        return [Finding("body", f"{message} Move detail to attached files.")]
    read, problems = parse_skill(file)
    if read is None:
        return [Finding("frontmatter", problem.message) for problem in problems]
    if lost := [k for k, value in version.frontmatter.items() if read.frontmatter.get(k) != value]:
        message = f"`{lost[0]}` has a field of its own, or a value that a SKILL.md cannot hold."
        return [Finding("frontmatter", message)]
    return []


def _file_of(version: SkillVersion) -> bytes:
    return render_skill(as_skill(version)).encode(errors="replace")
