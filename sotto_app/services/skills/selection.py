"""Choosing the skills for a request."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from django.conf import settings
from django.db import DatabaseError

from sotto_app.core.equipment import SkillChoice
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Message
from sotto_app.models import SkillVersion
from sotto_app.models.fields import storable
from sotto_app.services import database
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import PublicModel
from sotto_app.services.skills.embedders import OFF, UPSTREAM
from sotto_app.services.skills.index import index
from sotto_app.services.skills.shelf import Entry, Shelf, shelf
from sotto_app.skills.matching import (
    Matcher,
    ModelUnavailable,
    SkillCaps,
    choose_skills,
    is_quick,
)
from sotto_app.skills.skill import Skill

PATIENCE_SECONDS = 2

_VERSIONED = re.compile(r"(.+)@([0-9]{1,9})")
_NOTHING = SkillChoice()
_NO_MATCHING = Matcher(())


def skill_caps() -> SkillCaps:
    return SkillCaps(settings.SOTTO_MAX_SKILLS, settings.SOTTO_MAX_SKILL_TOKENS)


async def select_skills(
    messages: Sequence[Message], named: Sequence[str] | None, model: PublicModel, caller: Caller
) -> SkillChoice:
    """`named` is the request's `skills` field, or None for matching."""
    held = await shelf.get()
    if not held.entries and not named:
        return _NOTHING
    entries = (held.entries.get(name) for name in model.skills)
    given = [entry.skill for entry in entries if entry and entry.admits(model.name, caller.key_id)]
    if named is not None:
        skills = [await _named(held, name, model, caller) for name in named]
        return choose_skills(_NO_MATCHING, messages, named=skills, model_skills=given)

    allowed = held.allowed(model.name, caller.key_id)

    def choose(matcher: Matcher) -> SkillChoice:
        return choose_skills(
            matcher, messages, model_skills=given, allowed=allowed, caps=skill_caps()
        )

    def choose_slowly() -> SkillChoice:
        matcher = index().matcher(held)
        try:
            return choose(matcher)
        except ModelUnavailable as error:
            index().give_up(error)
            return choose(matcher.by_words)

    await index().catch_up(held, PATIENCE_SECONDS)
    if (matcher := index().ready(held)) and is_quick(matcher, messages, allowed):
        return choose(matcher)
    threads = _threads(index().model.startswith(UPSTREAM))
    return await asyncio.get_running_loop().run_in_executor(threads, choose_slowly)


async def warm_up() -> None:
    """Have the model fetched and the skills embedded before a request needs them."""
    if index().model == OFF:
        return
    with suppress(database.DatabaseDown, DatabaseError):  # The first request will report it.
        index().prepare(await shelf.get())


@cache
def _threads(is_remote: bool) -> ThreadPoolExecutor:
    """A local model gets one core at most. Calls to an upstream's only wait, so they overlap."""
    return ThreadPoolExecutor(16 if is_remote else 1, thread_name_prefix="sotto-matching")


async def _named(held: Shelf, name: str, model: PublicModel, caller: Caller) -> Skill:
    entry = held.entries.get(name)
    if not entry and (versioned := _VERSIONED.fullmatch(storable(name))):
        entry = await _version(held, versioned[1], int(versioned[2]), caller)
    if entry and entry.admits(model.name, caller.key_id):
        return entry.skill
    # One message for every cause, so that a key cannot find out what other keys have.
    raise RequestError(
        f"There is no skill '{name[:300]}' for this key and model. "
        "Check its name, and that it is published and enabled.",
        param="skills",
        code="skill_not_found",
    )


async def _version(held: Shelf, name: str, number: int, caller: Caller) -> Entry | None:
    """An ordinary key may pin a published version of a skill that it could have unpinned.

    Drafts, and versions of a disabled skill, are for administrators to try.
    """
    live = held.entries.get(name)
    if live and live.skill.version == number:
        return live
    versions = SkillVersion.objects.filter(name=name, number=number, skill__name=name)
    version = await database.in_thread(versions.first)
    if version and (caller.is_admin or caller.key_id is None):
        return Entry(Entry.of(version).skill, (), frozenset())
    if version and live and not version.draft:
        return Entry(Entry.of(version).skill, live.only_models, live.only_keys)
    return None
