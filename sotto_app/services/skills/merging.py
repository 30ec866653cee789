"""Saving an edit that began from a version which may no longer be the newest."""

from collections.abc import Mapping
from typing import Any

from django.db import transaction

from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills.editing import Author, Conflict, edit, locked, proposed

_ITEM_BY_ITEM = ("keywords", "examples", "counter_examples")


class Clash(Conflict):
    """`merged` is this edit, with those of their changes that it does not contradict."""

    def __init__(self, theirs: SkillVersion, merged: SkillVersion) -> None:
        super().__init__(f"Version {theirs.number} was saved in the meantime.")
        self.theirs, self.merged = theirs, merged


@transaction.atomic
def save_edit(
    skill: Skill, base: SkillVersion, changes: Mapping[str, Any], author: Author, *, draft: bool
) -> Skill:
    """Changes that someone else made to other fields since `base` are kept."""
    skill = locked(skill)
    theirs, mine = skill.newest, proposed(base, changes)
    merged, clashes = mine.content, False
    for name, was in base.content.items():
        my, their = getattr(mine, name), getattr(theirs, name)
        if my == was:
            merged[name] = their
        elif name in _ITEM_BY_ITEM:
            dropped, seen = set(was) - set(their), {*was, *my}
            merged[name] = [i for i in my if i not in dropped] + [i for i in their if i not in seen]
        elif their not in (was, my):
            clashes = True
    publishes_unseen_draft = theirs != base and theirs.draft and not draft
    if clashes or publishes_unseen_draft:
        raise Clash(theirs, SkillVersion(**merged))
    return edit(skill, merged, author, draft=draft)
