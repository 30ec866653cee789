"""Changing a skill: saving drafts, merging concurrent edits, publishing and deleting.

Each save adds a version, and no version's content ever changes. A draft records the version that
its changes are relative to, so publishing it merges them into whatever is live by then.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import Max, Q
from django.utils import timezone

from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills.catalog import to_skill
from sotto_app.services.skills.merging import Merge, merge
from sotto_app.skills.skill import Finding, check_skill, format_size
from sotto_app.skills.skill_file import parse_skill, render_skill
from sotto_app.skills.words import normalize_request

SECOND_PERSON = "In this team a change is saved as a draft, which a second person publishes."


@dataclass(frozen=True, slots=True)
class Author:
    name: str
    source: SkillVersion.Source
    commit: str = ""
    team_id: int | None = None  # the team that a new skill gets


class Invalid(Exception):
    def __init__(self, *findings: Finding) -> None:
        super().__init__(" ".join(finding.message for finding in findings))
        self.findings = findings


class Conflict(Exception):
    """Someone else changed the skill first."""


class Deleted(Conflict):
    """Someone else deleted the skill first."""


class Clash(Conflict):
    """An edit cannot be merged with `theirs`."""

    def __init__(self, theirs: SkillVersion, merge: Merge) -> None:
        fields = ", ".join(merge.conflicts)
        super().__init__(f"Version {theirs.number} changed the same fields ({fields}).")
        self.theirs, self.merge = theirs, merge


def build_version(before: SkillVersion | None, changes: Mapping[str, Any]) -> SkillVersion:
    """Return an unsaved version, with the changes tidied as an import would tidy them."""
    content = before.content if before else {}
    for name, value in changes.items():
        content[name] = _TIDY[name](value) if name in _TIDY else value
    return SkillVersion(**content)


@transaction.atomic
def create(content: Mapping[str, Any], author: Author, *, draft: bool = False) -> Skill:
    version = build_version(None, content)
    _require_valid(version)
    skill = Skill(name=version.name, team_id=author.team_id)
    _save_skill(skill)
    if draft:
        skill.draft = _add_version(skill, version, author, draft=True)
    elif skill.needs_second_person:
        raise Conflict(SECOND_PERSON)
    else:
        skill.live = _add_version(skill, version, author, draft=False)
    _save_skill(skill)
    return skill


@transaction.atomic
def edit(
    skill: Skill,
    changes: Mapping[str, Any],
    author: Author,
    *,
    expected: int | None = None,
    draft: bool = False,
) -> Skill:
    """Publish changes at once, or add them to the draft.

    `expected` is the number of the version that was read: the live one, or the draft.
    """
    skill = lock_skill(skill)
    base = find_base(skill, expected, draft)
    if draft:
        return save_draft(skill, base, changes, author)
    if skill.needs_second_person:
        raise Conflict(SECOND_PERSON)
    version = build_version(base, changes)
    _require_valid(version, base)
    if not base.draft:
        return _make_live(skill, _add_version(skill, version, author, draft=False))
    if skill.live:
        merged = merge(base.base, version, skill.live)
        if merged.conflicts:
            raise Clash(skill.live, merged)
        version = merged.version
    skill.draft = None
    return _make_live(skill, _add_version(skill, version, author, draft=False, base=base))


def find_base(skill: Skill, expected: int | None, draft: bool) -> SkillVersion:
    """Return the version that an edit starts from, or raise Conflict if that is not `expected`."""
    base = skill.current
    if skill.draft and (expected == skill.draft.number or (draft and expected is None)):
        base = skill.draft
    if expected not in (None, base.number):
        raise Conflict(
            f"The skill is at version {base.number}, not {expected}. "
            "Read it again, and apply your change to that."
        )
    return base


@transaction.atomic
def save_draft(
    skill: Skill, base: SkillVersion, changes: Mapping[str, Any], author: Author
) -> Skill:
    """Add to the draft what was changed since `base`, or raise Clash. Nothing goes live."""
    skill = lock_skill(skill)
    version = build_version(base, changes)
    if skill.draft:
        theirs, origin = skill.draft, skill.draft.base
        if not base.draft:
            theirs, origin = _rebase(skill, theirs, origin)
        merged = merge(base, version, theirs)
        if merged.conflicts:
            raise Clash(skill.draft, merged)
        version = merged.version
    elif base.draft and not base.derived.filter(draft=False).exists():
        origin = base.base  # The draft was discarded, but its text is still in the form.
    else:
        origin = base
    version, origin = _rebase(skill, version, origin)
    _require_valid(version, base, skill.draft, skill.live)
    _require_free_name(skill, version.name)
    if version.changes_from(skill.draft or skill.current):
        skill.draft = _add_version(skill, version, author, draft=True, base=origin)
        _save_skill(skill)
    return skill


@transaction.atomic
def stage(
    skill: Skill, base: SkillVersion, changes: Mapping[str, Any], author: Author
) -> SkillVersion:
    """Store an edit of the live version for `publish`, leaving the skill's draft as it is."""
    skill = lock_skill(skill)
    version = build_version(base, changes)
    _require_valid(version, base, skill.live)
    _require_free_name(skill, version.name)
    return _add_version(skill, version, author, draft=True, base=base)


def is_restored(skill: Skill, version: SkillVersion) -> bool:
    """Return whether publishing a version brings back its whole text, and not just its changes."""
    is_file = version == skill.file_version and version != skill.draft
    return not version.draft or (is_file and not skill.file_conflict)


def preview_publish(skill: Skill, version: SkillVersion) -> Merge:
    """Return what would be live after publishing a draft or an earlier version."""
    # A skill that was deleted and brought back has no live version, but had one.
    last = skill.live or skill.versions.filter(draft=False).first() or version
    if not is_restored(skill, version):
        return merge(version.base, version, last)
    # Going back to an old text must not lift a limit that was set since.
    limits = {"only_models": last.only_models, "only_keys": last.only_keys}
    limits["public"] = last.public
    return Merge(build_version(version, limits | {"name": skill.name}), [])


@transaction.atomic
def publish(version: SkillVersion, author: Author, *, state: str) -> Skill:
    """Publish what `preview_publish` gave when the skill was in that `state`."""
    skill = lock_skill(version.skill, state)
    version.refresh_from_db()
    if version.awaits_another(author.name):
        raise Conflict(SECOND_PERSON)
    content = preview_publish(skill, version).version
    content.commit = version.commit
    _require_valid(content, version, skill.live)
    is_newest = not skill.versions.filter(draft=False, number__gt=version.number).exists()
    if is_restored(skill, version):
        content.note = f"Restored version {version.number}"
        live = _add_version(skill, content, author, draft=False)
    elif is_newest and not content.changes_from(version):
        live = version
        live.draft, live.created_at = False, timezone.now()
        if author.name != live.author:
            live.note = f"Published by {author.name}"[:200]
        live.save()
    else:
        content.note = f"Published draft {version.number}"
        live = _add_version(skill, content, author, draft=False, base=version)
    if version == skill.draft:
        skill.draft = None
    if version == skill.file_version:
        skill.file_conflict = False
    return _make_live(skill, live)


@transaction.atomic
def discard_draft(skill: Skill, draft_id: int) -> None:
    """Drop the draft, provided that it is the one that was seen. It stays among the versions."""
    skill = lock_skill(skill)
    if skill.draft_id != draft_id or not skill.live:
        raise Conflict("The draft has changed since you opened the page. Nothing was discarded.")
    skill.draft = None
    _save_skill(skill)


@transaction.atomic
def delete(skill: Skill, *, state: str | None = None) -> None:
    """Hide a skill. Its versions and its links to models and tools stay, for `undelete`."""
    skill = lock_skill(skill, state)
    skill.deleted_at = timezone.now()
    _save_skill(skill)


@transaction.atomic
def undelete(skill: Skill, author: Author, *, name: str = "") -> Skill:
    """Bring a deleted skill back unpublished, under its own name or a new one."""
    skill = Skill.with_deleted.select_for_update().get(pk=skill.pk)
    if not skill.deleted_at:
        return skill
    skill.name, last = name or skill.name, skill.draft or skill.current
    if not skill.draft or last.name != skill.name:
        origin = last.base if last.draft else last
        copy = build_version(last, {"name": skill.name})
        skill.draft = _add_version(skill, copy, author, draft=True, base=origin)
    skill.live, skill.deleted_at = None, None
    _save_skill(skill)
    return skill


@transaction.atomic
def create_from_file(version: SkillVersion, author: Author, *, draft: bool) -> Skill:
    """Add a skill that follows a file. As in an import, a broken rule is only a warning."""
    skill = Skill(name=version.name)
    _save_skill(skill)
    skill.file_version = _add_version(skill, version, author, draft=draft)
    skill.live, skill.draft = (None, version) if draft else (version, None)
    _save_skill(skill)
    return skill


@transaction.atomic
def follow_file(
    skill: Skill,
    version: SkillVersion,
    path: str,
    author: Author,
    *,
    may_publish: bool,
    as_draft: bool = False,
) -> Skill:
    """Merge a changed file into the live version or the draft, or record the conflict."""
    skill = lock_skill(skill)
    last = skill.file_version
    if last and not version.changes_from(last):
        return skill  # Another process has just read it.
    base = last.base if last and skill.file_conflict else last
    edited = skill.draft if as_draft and skill.draft else skill.current
    merged = merge(base, version, edited)
    changes_skill = bool(merged.version.changes_from(edited))
    if as_draft and base and changes_skill and not merged.conflicts:
        skill.file_path, skill.file_conflict = path, False
        return _draft_file(skill, version, merged.version, author)
    is_clean = may_publish and base and skill.live and not merged.conflicts
    skill.file_path, skill.file_conflict = path, changes_skill and not is_clean
    publishes = changes_skill and not skill.file_conflict
    is_whole = publishes and not merged.version.changes_from(version)
    skill.file_version = _add_version(skill, version, author, draft=not is_whole, base=base)
    if is_whole:
        _make_live(skill, skill.file_version)
    elif publishes:
        merged.version.note = "Merged with the changed file"
        _make_live(skill, _add_version(skill, merged.version, author, draft=False))
    else:
        _save_skill(skill)
    return skill


def _draft_file(skill: Skill, file: SkillVersion, merged: SkillVersion, author: Author) -> Skill:
    """Make `merged` the draft. If it holds only the file's text, one version serves as both."""
    merged, origin = _rebase(skill, merged, skill.draft.base if skill.draft else skill.live)
    skill.draft = skill.file_version = _add_version(skill, file, author, draft=True, base=origin)
    if merged.changes_from(file):
        merged.note = "Merged with the changed file"
        skill.draft = _add_version(skill, merged, author, draft=True, base=origin)
    if skill.live and not merged.changes_from(skill.live):
        skill.draft = None  # The file took back what was waiting.
    _save_skill(skill)
    return skill


@transaction.atomic
def switch(skill: Skill, author: Author, *, enabled: bool, as_draft: bool) -> Skill:
    """Switch a skill off because its file has gone, or on because the file is back."""
    skill = lock_skill(skill)
    is_live = bool(skill.live) and not as_draft
    before, origin = skill.current, skill.live
    if skill.draft and not is_live:
        before, origin = _rebase(skill, skill.draft, skill.draft.base)
    if before.enabled == enabled:
        return skill
    version = build_version(before, {"enabled": enabled})
    version.note = "It is back in its repository" if enabled else "It has left its repository"
    if is_live:
        return _make_live(skill, _add_version(skill, version, author, draft=False))
    skill.draft = _add_version(skill, version, author, draft=True, base=origin)
    _save_skill(skill)
    return skill


@transaction.atomic
def dismiss_file_conflict(skill: Skill, *, state: str) -> None:
    """Keep the skill as it is. Later changes to its file are merged as usual."""
    skill = lock_skill(skill, state)
    skill.file_conflict = False
    _save_skill(skill)


@transaction.atomic
def add_example_to_draft(skill: Skill, request: str, author: Author, *, should_fire: bool) -> Skill:
    """Add a request to the draft as an example or a counter-example."""
    skill = lock_skill(skill)
    base = skill.draft or skill.current
    return save_draft(skill, base, add_example(base, request, should_fire=should_fire), author)


def add_example(version: SkillVersion, request: str, *, should_fire: bool) -> dict[str, list[str]]:
    """Return the version's examples and counter-examples, with the request in just one list."""
    request = " ".join(request.split())
    if not request:
        raise Invalid(Finding("examples", "Type a request, as a user would write it."))
    same = normalize_request(request)
    lists = {
        name: [text for text in getattr(version, name) if normalize_request(text) != same]
        for name in ("examples", "counter_examples")
    }
    lists["examples" if should_fire else "counter_examples"].append(request)
    return lists


def lock_skill(skill: Skill, state: str | None = None) -> Skill:
    """Reload a skill and lock it until the transaction ends. It must be in the given state."""
    locked = Skill.objects.select_for_update().filter(pk=skill.pk).first()
    if locked is None:
        raise Deleted(f"The skill {skill.name} has been deleted.")
    if state not in (None, locked.state):
        raise Conflict(f"The skill {skill.name} has changed since you opened the page.")
    return locked


def _rebase(
    skill: Skill, version: SkillVersion, origin: SkillVersion | None
) -> tuple[SkillVersion, SkillVersion | None]:
    """Return a draft and its base, brought up to the live version unless the two conflict."""
    if skill.live and origin != skill.live:
        merged = merge(origin, version, skill.live)
        if not merged.conflicts:
            return merged.version, skill.live
    return version, origin


def _add_version(
    skill: Skill,
    version: SkillVersion,
    author: Author,
    *,
    draft: bool,
    base: SkillVersion | None = None,
) -> SkillVersion:
    earlier = SkillVersion.objects.filter(Q(name=version.name) | Q(skill=skill))
    version.number = (earlier.aggregate(last=Max("number"))["last"] or 0) + 1
    version.skill, version.draft = skill, draft
    version.base_id = base.pk if base else None
    version.author, version.source = author.name, author.source
    version.commit = author.commit or version.commit
    try:
        version.save()
    except IntegrityError:
        raise Conflict(f"Someone has just saved a skill called {version.name}.") from None
    return version


def _make_live(skill: Skill, version: SkillVersion) -> Skill:
    skill.live = version
    if skill.draft and not preview_publish(skill, skill.draft).version.changes_from(version):
        skill.draft = None  # All of its changes are live now.
    _save_skill(skill)
    return skill


def _save_skill(skill: Skill) -> None:
    if skill.live or skill.draft:
        skill.name = skill.current.name
    try:
        skill.save()
    except IntegrityError:
        raise _refuse_name(skill.name) from None


def _require_free_name(skill: Skill, name: str) -> None:
    if Skill.objects.filter(name=name).exclude(pk=skill.pk).exists():
        raise _refuse_name(name)


def _refuse_name(name: str) -> Invalid:
    return Invalid(Finding("name", f"There is already a skill called {name}. Choose another name."))


def _clean_text(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text).strip()


def _clean_texts(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_clean_text, texts))))


def _clean_keywords(words: Iterable[str]) -> list[str]:
    return _clean_texts(" ".join(word.lower().split()) for word in words)


_TIDY: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("name", "description", "body"), _clean_text),
    **dict.fromkeys(("examples", "counter_examples", "only_models"), _clean_texts),
    "keywords": _clean_keywords,
    "only_keys": lambda ids: sorted(set(ids)),
}


def check_version(version: SkillVersion, *stored: SkillVersion | None) -> list[Finding]:
    """Check the rules. Imports keep broken skills, so a value in a `stored` version is excused."""
    skill = replace(to_skill(version), files=dict.fromkeys(version.files, b""))

    def is_excused(field: str) -> bool:
        if field == "description" and not skill.description:
            return not skill.needs_description
        values = [getattr(other, field) for other in stored if other and other.pk]
        return field == "frontmatter" or getattr(version, field) in values

    findings = [replace(f, advice=f.advice or is_excused(f.field)) for f in check_skill(skill)]
    if all(finding.advice for finding in findings):
        findings += _check_portable(version)
    return findings


def _require_valid(version: SkillVersion, *stored: SkillVersion | None) -> None:
    if broken := [finding for finding in check_version(version, *stored) if not finding.advice]:
        raise Invalid(*broken)


def _check_portable(version: SkillVersion) -> list[Finding]:
    """Check that the version would survive export and import."""
    limit = settings.SOTTO_MAX_SKILL_BYTES
    texts = (version.body, *version.keywords, *version.examples, *version.counter_examples)
    if sum(map(len, texts)) > limit or len(file := _render_file(version)) > limit:
        message = f"The skill is over the limit of {format_size(limit)} (SOTTO_MAX_SKILL_BYTES)."
        return [Finding("body", f"{message} Move detail to attached files.")]
    read, problems = parse_skill(file)
    if read is None:
        return [Finding("frontmatter", problem.message) for problem in problems]
    if lost := [k for k, value in version.frontmatter.items() if read.frontmatter.get(k) != value]:
        message = f"`{lost[0]}` has a field of its own, or a value that a SKILL.md cannot hold."
        return [Finding("frontmatter", message)]
    return []


def _render_file(version: SkillVersion) -> bytes:
    return render_skill(to_skill(version)).encode(errors="replace")
