"""The registered tools, as each process holds them."""

from collections import defaultdict
from dataclasses import dataclass, field

from django.conf import settings

from sotto_app.core.equipment import NearMiss, SkillUse, ToolSpec
from sotto_app.models import Memory, Tool
from sotto_app.services.cache import Cached
from sotto_app.services.database import in_thread
from sotto_app.services.skills.reading import allowed_tools, skill_files


@dataclass(frozen=True, slots=True)
class SkillKit:
    """What a version of a skill brings beside its text."""

    tools: list[str]  # as its `allowed-tools` names them
    files: list[str]


@dataclass(frozen=True, slots=True)
class Toolbox:
    tools: dict[str, Tool]  # Rows with their servers loaded, so that reading one queries nothing.
    specs: dict[str, ToolSpec]  # of the tools that can be offered
    by_skill: dict[str, list[str]]
    memory: Memory | None
    _kits: dict[tuple[str, int | None], SkillKit] = field(default_factory=dict)

    async def kit(self, skill: SkillUse | NearMiss) -> SkillKit:
        """Read once for each version, when a request first needs it."""
        key = (skill.name, skill.version)
        if key not in self._kits:
            self._kits[key] = await in_thread(_read_kit, *key)
        return self._kits[key]


def _read_kit(name: str, version: int | None) -> SkillKit:
    return SkillKit(allowed_tools(name, version), skill_files(name, version))


def why_off(tool: Tool) -> str | None:
    """Why this tool is offered to no model, or None if it is on."""
    if tool.withdrawn and tool.kind == Tool.Kind.MEMORY:
        return "Memory is off. Set STIGMEM_URL, or turn it on in the admin."
    if tool.withdrawn and tool.server:
        return f"The MCP server '{tool.server}' no longer has it."
    if tool.withdrawn:
        return "It is no longer in SOTTO_PYTHON_TOOLS."
    return None if tool.enabled else "It is disabled."


def _load() -> Toolbox:
    tools = {tool.name: tool for tool in Tool.objects.select_related("server")}
    specs = {name: tool.spec for name, tool in tools.items() if not why_off(tool)}
    by_skill = defaultdict(list)
    for skill, tool in Tool.skills.through.objects.values_list("skill__name", "tool__name"):
        by_skill[skill].append(tool)
    memory = None if settings.STIGMEM_URL else Memory.objects.first()
    return Toolbox(tools, specs, dict(by_skill), memory)


toolbox = Cached(_load, "tools", "skills")
