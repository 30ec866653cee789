"""Three-way merging of a skill's versions, field by field."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from sotto_app.models import SkillVersion

MAX_MERGED_LINES = 2_000

_MISSING = object()


@dataclass(frozen=True, slots=True)
class Merge:
    version: SkillVersion  # unsaved; where the two sides conflict, it has the newcomer's value
    conflicts: list[str]  # the fields that both sides changed in different ways


def merge(base: SkillVersion | None, mine: SkillVersion, theirs: SkillVersion) -> Merge:
    """Apply to `theirs` the changes that lead from `base` to `mine`."""
    content, conflicts = {}, []
    for name, old in (base or SkillVersion()).content.items():
        my, their = getattr(mine, name), getattr(theirs, name)
        content[name], is_clean = _merge_values(old, my, their, _MERGERS.get(name))
        if not is_clean:
            conflicts.append(name)
    return Merge(SkillVersion(**content), conflicts)


def _merge_values(
    old: Any, my: Any, their: Any, merge_parts: Callable[..., tuple[Any, bool]] | None = None
) -> tuple[Any, bool]:
    """Return the merged value, and whether it holds the changes of both sides."""
    if my == old:
        return their, True
    if their in (old, my):
        return my, True
    if merge_parts:
        return merge_parts(old, my, their)
    return my, False


def _merge_items(old: list[str], my: list[str], their: list[str]) -> tuple[list[str], bool]:
    dropped, seen = set(old) - set(their), {*old, *my}
    return [i for i in my if i not in dropped] + [i for i in their if i not in seen], True


def _merge_keys(*sides: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    merged = {
        key: _merge_values(*(side.get(key, _MISSING) for side in sides))
        for key in sides[1] | sides[2]
    }
    values = {key: value for key, (value, _) in merged.items() if value is not _MISSING}
    return values, all(is_clean for _, is_clean in merged.values())


def _merge_lines(old: str, my: str, their: str) -> tuple[str, bool]:
    """Merge two edits of a text, provided that an unchanged line separates their changes."""
    lines, *sides = (text.split("\n") for text in (old, my, their))
    if max(map(len, (lines, *sides))) > MAX_MERGED_LINES:
        return my, False
    edits = {
        (start, end, tuple(side[first:last]))
        for side in sides
        for tag, start, end, first, last in SequenceMatcher(None, lines, side).get_opcodes()
        if tag != "equal"
    }
    limit = len(lines) + 1
    for start, end, new in sorted(edits, reverse=True):
        if end >= limit:
            return my, False
        lines[start:end], limit = new, start
    return "\n".join(lines), True


# The limits to models and keys are not merged item by item: an empty result would lift them.
_MERGERS: dict[str, Callable[..., tuple[Any, bool]]] = {
    "keywords": _merge_items,
    "examples": _merge_items,
    "counter_examples": _merge_items,
    "frontmatter": _merge_keys,
    "files": _merge_keys,
    "body": _merge_lines,
}
