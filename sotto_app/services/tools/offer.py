"""Choosing the server-side tools that a run is offered."""

from collections.abc import Sequence

from sotto_app.core.equipment import NearMiss, SkillChoice, SkillUse, ToolSpec
from sotto_app.core.errors import RequestError
from sotto_app.models.tools import BUILT_IN_NAMES
from sotto_app.runtime import demo
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import PublicModel
from sotto_app.services.tools.skill_tools import skill_tool_specs
from sotto_app.services.tools.toolbox import Toolbox, toolbox, why_off


async def offer_tools(
    named: Sequence[str], model: PublicModel, skills: SkillChoice, caller: Caller
) -> tuple[ToolSpec, ...]:
    """`named` is the request's `server_tools` field. Raises RequestError.

    They go by name, so that the same tools always make the same prefix for a provider to cache.
    """
    offered = _built_in(model)
    if named or model.tools or model.skill_tools or skills.fired:
        box = await toolbox.get()
        for name in named:
            _check_named(name, box, offered, caller)
        wanted = [*named, *model.tools, *await _of_skills(skills.fired, box)]
        offered |= {name: box.specs[name] for name in wanted if name in box.specs}
    specs = [offered[name] for name in sorted(offered)]
    if model.skill_tools:
        specs += await _for_reading(skills, box)
    return tuple(spec for spec in specs if caller.may_use_tool(spec.name))


def _built_in(model: PublicModel) -> dict[str, ToolSpec]:
    return {demo.TOOL.name: demo.TOOL} if model.ways[0].target is demo.TARGET else {}


def _check_named(name: str, box: Toolbox, built_in: dict[str, ToolSpec], caller: Caller) -> None:
    if not caller.may_use_tool(name):
        message = f"This API key may not use the tool '{name[:100]}'."
        raise RequestError(message, 403, param="server_tools", code="tool_not_allowed")
    if name in box.specs or name in built_in:
        return
    if name in BUILT_IN_NAMES:
        message = f"'{name}' is built in. It is turned on for a model, in the admin."
    elif tool := box.tools.get(name):
        message = f"The server-side tool '{name}' cannot be used. {why_off(tool)}"
    else:
        message = f"There is no server-side tool named '{name[:100]}'. The admin lists them."
    raise RequestError(message, param="server_tools", code="tool_not_found")


async def _of_skills(fired: Sequence[SkillUse], box: Toolbox) -> list[str]:
    names: list[str] = []
    for skill in fired if box.specs else ():
        names += [*box.by_skill.get(skill.name, ()), *(await box.kit(skill)).tools]
    return names


async def _for_reading(skills: SkillChoice, box: Toolbox) -> list[ToolSpec]:
    within_reach: list[SkillUse | NearMiss] = [*skills.fired, *skills.near_misses]
    files = {skill.name: (await box.kit(skill)).files for skill in within_reach}
    return skill_tool_specs(skills, files)
