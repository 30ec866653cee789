"""The registered tools, as each process holds them."""

from collections import defaultdict
from dataclasses import dataclass, field

from django.conf import settings

from sotto_app.core.equipment import ToolSpec
from sotto_app.models import Memory, Tool
from sotto_app.services.cache import Cached


@dataclass(frozen=True, slots=True)
class Toolbox:
    tools: dict[str, Tool]  # Rows with their servers loaded, so that reading one queries nothing.
    specs: dict[str, ToolSpec]  # of the tools that can be offered
    by_skill: dict[str, list[str]]
    memory: Memory | None
    # What `allowed-tools` says, by a skill's name and version. Filled as skills fire.
    named_by_skill: dict[tuple[str, int | None], list[str]] = field(default_factory=dict)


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
