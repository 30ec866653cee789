"""Choosing the server-side tools that a run is offered."""

from collections.abc import Sequence

from sotto_app.core.equipment import SkillChoice, ToolSpec
from sotto_app.runtime import demo
from sotto_app.services.keys import Caller
from sotto_app.services.routing import PublicModel


async def offer_tools(
    named: Sequence[str], model: PublicModel, skills: SkillChoice, caller: Caller
) -> tuple[ToolSpec, ...]:
    """`named` is the request's `server_tools` field."""
    return (demo.TOOL,) if model.ways[0].target is demo.TARGET else ()
