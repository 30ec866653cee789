"""Two versions of a skill, laid side by side."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

from sotto_app.admin.skills.form import SkillForm
from sotto_app.models import ApiKey, SkillVersion
from sotto_app.skills.skill_file import render_keys

_CONTEXT_LINES = 3
# Comparing takes time by the square of the length, so more than this is shown as replaced whole.
_MOST_LINES, _MOST_WORDS = 3_000, 500

Line = list[tuple[str, bool]]  # its pieces, and whether each is a changed one


@dataclass(frozen=True, slots=True)
class Row:
    left: Line | None = None
    right: Line | None = None
    changed: bool = False
    skipped: int = 0  # unchanged lines that the row stands for


@dataclass(frozen=True, slots=True)
class Difference:
    label: str
    rows: list[Row]


def differences(before: SkillVersion | None, after: SkillVersion) -> list[Difference]:
    return [
        Difference(label_of(name), list(_rows(_lines(before, name), _lines(after, name))))
        for name in changed_fields(before or SkillVersion(), after)
    ]


def changed_fields(before: SkillVersion, after: SkillVersion) -> list[str]:
    return [name for name, value in after.content.items() if getattr(before, name) != value]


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
    for is_same, old, new in _runs(left, right, _MOST_LINES):
        if not is_same:
            yield from (_changed(*pair) for pair in zip_longest(old, new))
        elif (skipped := len(old) - 2 * _CONTEXT_LINES) > 1:
            yield from map(_same, old[:_CONTEXT_LINES])
            yield Row(skipped=skipped)
            yield from map(_same, old[-_CONTEXT_LINES:])
        else:
            yield from map(_same, old)


def _same(line: str) -> Row:
    return Row([(line, False)], [(line, False)])


def _changed(old: str | None, new: str | None) -> Row:
    if old is None or new is None:
        left, right = (None if line is None else [(line, False)] for line in (old, new))
        return Row(left, right, changed=True)
    runs = list(_runs(re.findall(r"\w+|\W", old), re.findall(r"\w+|\W", new), _MOST_WORDS))
    return Row(
        [("".join(words), not is_same) for is_same, words, _ in runs if words],
        [("".join(words), not is_same) for is_same, _, words in runs if words],
        changed=True,
    )


def _runs(
    left: Sequence[str], right: Sequence[str], most: int
) -> Iterator[tuple[bool, Sequence[str], Sequence[str]]]:
    """Stretches of each side, and whether they are the same."""
    start = _shared(left, right)
    end = _shared(left[start:][::-1], right[start:][::-1])
    old, new = left[start : len(left) - end], right[start : len(right) - end]
    yield True, left[:start], right[:start]
    if len(old) * len(new) > most**2:
        yield False, old, new
    else:
        for tag, a, b, c, d in SequenceMatcher(None, old, new).get_opcodes():
            yield tag == "equal", old[a:b], new[c:d]
    yield True, left[len(left) - end :], right[len(right) - end :]


def _shared(left: Sequence[str], right: Sequence[str]) -> int:
    unequal = (at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(unequal, min(len(left), len(right)))
