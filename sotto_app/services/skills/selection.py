"""Choosing the skills for a request."""

from collections.abc import Sequence

from sotto_app.core.equipment import SkillChoice
from sotto_app.core.messages import Message
from sotto_app.services.keys import Caller
from sotto_app.services.routing import PublicModel


async def select_skills(
    messages: Sequence[Message], named: Sequence[str] | None, model: PublicModel, caller: Caller
) -> SkillChoice:
    """`named` is the request's `skills` field, or None for matching."""
    return SkillChoice()
