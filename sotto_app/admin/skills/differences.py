"""Two versions of a skill, laid side by side."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from sotto_app.admin.skills.form import SkillForm
from sotto_app.models import ApiKey, SkillVersion
from sotto_app.services.differences import Piece, marked, stretches
from sotto_app.skills.skill_file import render_keys

_CONTEXT_LINES = 3


@dataclass(frozen=True, slots=True)
class Row:
    left: list[Piece] | None = None
    right: list[Piece] | None = None
    changed: bool = False
    skipped: int = 0  # unchanged lines that the row stands for


@dataclass(frozen=True, slots=True)
class Difference:
    label: str
    rows: list[Row]


def differences(before: SkillVersion | None, after: SkillVersion) -> list[Difference]:
    return [
        Difference(label_of(name), list(_rows(_lines(before, name), _lines(after, name))))
        for name in after.changes_from(before or SkillVersion())
    ]


def label_of(field: str) -> str:
    return str(SkillForm.base_fields[field].label or field.capitalize())


def _lines(version: SkillVersion | None, field: str) -> list[str]:
    if version is None:
        return []
    value: Any = getattr(version, field)
    if field == "frontmatter":
        return render_keys(value).splitlines()
    if field == "files":
        return [f"{path} ({digest[:8]})" for path, digest in value.items()]
    if field == "only_keys":
        names = dict(ApiKey.objects.filter(pk__in=value).values_list("pk", "name"))
        return [names.get(pk, "A deleted key") for pk in value]
    if isinstance(value, bool):
        return ["Yes" if value else "No"]
    return value.splitlines() if isinstance(value, str) else value


def _rows(left: list[str], right: list[str]) -> Iterator[Row]:
    for differs, old, new in stretches(left, right):
        if differs:
            yield from (_changed(*pair) for pair in zip_longest(old, new))
        elif (skipped := len(old) - 2 * _CONTEXT_LINES) > 1:
            yield from map(_same, old[:_CONTEXT_LINES])
            yield Row(skipped=skipped)
            yield from map(_same, old[-_CONTEXT_LINES:])
        else:
            yield from map(_same, old)


def _same(line: str) -> Row:
    return Row([Piece(line, False)], [Piece(line, False)])


def _changed(old: str | None, new: str | None) -> Row:
    if old is None or new is None:
        left, right = (None if line is None else [Piece(line, False)] for line in (old, new))
        return Row(left, right, changed=True)
    return Row(*marked(old, new), changed=True)
