"""The registered tools: offering them to a run, and calling them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from typing import Any
from uuid import uuid4

from django.conf import settings
from django.db import connections

from sotto_app.core.errors import RequestError
from sotto_app.core.plan import (
    NearMiss,
    Plan,
    PlannedRun,
    SkillChoice,
    SkillUse,
    ToolResult,
    ToolSpec,
)
from sotto_app.core.steps import Step, ToolStartedStep
from sotto_app.core.turns import Call
from sotto_app.models import Tool
from sotto_app.models.fields import UnreadableSecret
from sotto_app.models.tools import BUILT_IN_NAMES, HTTP_KIND
from sotto_app.runtime import demo
from sotto_app.services.access.keys import Caller, active_keys
from sotto_app.services.platform.cache import Cached
from sotto_app.services.platform.database import in_thread
from sotto_app.services.platform.process import is_loopback
from sotto_app.services.routing.models import PublicModel
from sotto_app.services.skills.catalog import (
    FILE_HEADING,
    list_enabled_scripts,
    list_skill_files,
    list_skill_tools,
    render_small_files,
)
from sotto_app.services.tools.kinds import (
    MCP_KIND,
    MEMORY_KIND,
    DemoKind,
    HttpKind,
    McpKind,
    MemoryKind,
    PythonKind,
    SkillKind,
    build_skill_tool_specs,
)
from sotto_app.services.tools.scripts import (
    SCRIPT_KIND,
    ScriptKind,
    describe_scripts,
    explain_no_sandbox,
)
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.running import run_tool
from sotto_app.tools.tool import Tool as BoundTool
from sotto_app.tools.tool import ToolContext, ToolError, ToolKind, ToolSessions

# A key is stored in `Tool.kind`, so it has at most 16 characters and never changes.
# When two new tools want the same name, the kind that is listed first gets it.
TOOL_KINDS: dict[str, ToolKind] = {
    HTTP_KIND: HttpKind(),
    MEMORY_KIND: MemoryKind(),
    SCRIPT_KIND: ScriptKind(),
    "python": PythonKind(),
    MCP_KIND: McpKind(),
    "skills": SkillKind(),
    "demo": DemoKind(),
}


def list_kind_choices() -> list[tuple[str, str]]:
    """Return the name and label of each kind that a registered tool can have."""
    return [(name, kind.label) for name, kind in TOOL_KINDS.items() if not kind.is_built_in]


def describe_source(tool: Tool) -> str:
    """Return a few words on where a tool comes from, such as "MCP: shop"."""
    if tool.kind not in TOOL_KINDS:
        return tool.kind
    return TOOL_KINDS[tool.kind].describe_source(tool.source)


def explain_unavailable(tool: Tool) -> str | None:
    """Return why the tool is offered to no model, or None if it can be offered."""
    if tool.kind not in TOOL_KINDS:
        return _explain_unknown_kind(tool)
    if tool.withdrawn:
        return TOOL_KINDS[tool.kind].explain_withdrawn(tool.source)
    if not tool.enabled:
        return "It is disabled."
    return None


def needs_grant(tool: Tool) -> bool:
    return tool.kind not in TOOL_KINDS or TOOL_KINDS[tool.kind].needs_grant


def _explain_unknown_kind(tool: Tool) -> str:
    return f"This version of Sotto has no tool kind '{tool.kind}'."


@dataclass(frozen=True, slots=True)
class SkillResources:
    """The tools and files that one version of a skill has beside its text."""

    tools: list[str]  # Linked to the skill, or named in its `allowed-tools`.
    files: list[str]  # The ones that a model can read.
    scripts: list[str]  # The ones that may run, and can.


@dataclass(frozen=True, slots=True)
class ToolRegistry:
    """The registered tools, as each process caches them."""

    tools: dict[str, Tool]  # Rows with their servers loaded, so that reading one queries nothing.
    specs: dict[str, ToolSpec]  # Only the tools that can be offered.
    script_spec: ToolSpec | None  # Not among `specs`, since only a skill's scripts bring it.
    _resources: dict[tuple[str, int | None], SkillResources] = field(default_factory=dict)
    _small_files: dict[tuple[str, int | None], str] = field(default_factory=dict)

    def find_planned(self, spec: ToolSpec | None) -> Tool | None:
        """Return the row of a tool in a plan, whatever its name is now."""
        if spec is None:
            return None
        if spec.row_id is None:
            return self.tools.get(spec.name)
        return next((tool for tool in self.tools.values() if tool.pk == spec.row_id), None)

    def is_granted(self, name: str, caller: Caller) -> bool:
        """Return whether the caller may use a tool. An unknown name needs a grant too."""
        tool = self.tools.get(name)
        if tool and not needs_grant(tool):
            return True
        return caller.may_use_tool(name)

    async def load_resources(self, skill: SkillUse | NearMiss) -> SkillResources:
        """Return a skill version's tools and files, which are queried only the first time."""
        key = (skill.name, skill.version)
        if key not in self._resources:
            self._resources[key] = await in_thread(_query_resources, *key)
        return self._resources[key]

    async def load_small_files(self, skill: SkillUse) -> str:
        """Return a skill version's small files as prompt text, queried only the first time."""
        key = (skill.name, skill.version)
        if key not in self._small_files:
            self._small_files[key] = await in_thread(render_small_files, *key)
        return self._small_files[key]


def _query_resources(name: str, version: int | None) -> SkillResources:
    scripts = list_enabled_scripts(name, version)
    if scripts and explain_no_sandbox():
        scripts = []
    return SkillResources(list_skill_tools(name, version), list_skill_files(name, version), scripts)


def _load_registry() -> ToolRegistry:
    tools = {tool.name: tool for tool in Tool.objects.select_related("server")}
    specs = {name: tool.spec for name, tool in tools.items() if not explain_unavailable(tool)}
    script_name = next((name for name in specs if tools[name].kind == SCRIPT_KIND), "")
    script_spec = specs.pop(script_name, None)
    return ToolRegistry(tools, specs, script_spec)


tool_registry = Cached(_load_registry, "tools", "skills")

_is_loopback = cache(is_loopback)


def is_local_only() -> bool:
    """Return whether Sotto serves only this machine: on loopback, with no name for a proxy.

    Only the web process knows, so a run records the answer for whichever worker takes it.
    """
    return _is_loopback(settings.SOTTO_HOST) and not settings.SOTTO_HAS_PUBLIC_NAME


def build_address_policy(loopback: bool) -> AddressPolicy:
    """Return the policy on which addresses tools and webhooks may reach.

    For a URL that the operator chose, `loopback` is a run's `loopback_only`, or `is_local_only()`
    outside of a run. For one that a model or a key's holder chose, it is False.
    """
    return AddressPolicy.allowing(settings.SOTTO_ALLOWED_NETWORKS, loopback=loopback)


@dataclass(frozen=True, slots=True)
class ToolOffer:
    specs: tuple[ToolSpec, ...]
    left_out: tuple[str, ...]  # The model's and the skills' tools that the key may not use.


async def offer_tools(
    requested: Sequence[str], model: PublicModel, skills: SkillChoice, caller: Caller
) -> ToolOffer:
    """Return the server-side tools for a run: the request's, the model's and the skills'.

    Raise RequestError if a `requested` tool cannot be used. The tools are sorted by name, so that
    the same tools always make the same prefix for a provider to cache.
    """
    offered, left_out = {}, set()
    if model.routes[0].target is demo.TARGET:
        offered[demo.TOOL.name] = demo.TOOL
    if requested or model.tools or model.skill_tools or skills.fired:
        registry = await tool_registry.get()
        for name in requested:
            _check_requested_tool(name, registry, offered, caller)
        asked = {*requested, *model.tools}
        names = asked.union(await _list_skills_tools(skills.fired, registry))
        for name in names.intersection(registry.specs):
            if registry.is_granted(name, caller):
                offered[name] = replace(registry.specs[name], is_from_skill=name not in asked)
            else:
                left_out.add(name)
    specs = [offered[name] for name in sorted(offered)]
    if model.skill_tools:
        specs += await _offer_skill_tools(skills, registry)
    elif skills.fired:
        specs += await _offer_skill_tools(SkillChoice(skills.fired), registry)
    return ToolOffer(tuple(specs), tuple(sorted(left_out)))


def _check_requested_tool(
    name: str, registry: ToolRegistry, built_in: dict[str, ToolSpec], caller: Caller
) -> None:
    """Raise RequestError unless the caller may use the named tool and it is available."""
    if name in built_in:
        return
    if name not in BUILT_IN_NAMES and not registry.is_granted(name, caller):
        message = f"This API key may not use the tool '{name[:100]}'."
        raise RequestError(message, 403, param="server_tools", code="tool_not_allowed")
    if name in registry.specs:
        return
    if name in BUILT_IN_NAMES or (registry.script_spec and name == registry.script_spec.name):
        message = f"'{name}' is built in. It comes with the skills that need it."
    elif tool := registry.tools.get(name):
        message = f"The server-side tool '{name}' cannot be used. {explain_unavailable(tool)}"
    else:
        message = f"There is no server-side tool named '{name[:100]}'. The admin lists them."
    raise RequestError(message, param="server_tools", code="tool_not_found")


async def _list_skills_tools(fired: Sequence[SkillUse], registry: ToolRegistry) -> list[str]:
    """Return the names of the tools that are attached to the skills or in their `allowed-tools`."""
    if not registry.specs:
        return []
    names: list[str] = []
    for skill in fired:
        names += (await registry.load_resources(skill)).tools
    return names


async def inline_skill_files(skills: SkillChoice) -> SkillChoice:
    """Return the skills with their small files added to their text."""
    registry, fired = await tool_registry.get(), []
    for skill in skills.fired:
        if FILE_HEADING not in skill.text:  # A fork's skills may have them already.
            skill = replace(skill, text=skill.text + await registry.load_small_files(skill))
        fired.append(skill)
    return replace(skills, fired=tuple(fired))


async def _offer_skill_tools(skills: SkillChoice, registry: ToolRegistry) -> list[ToolSpec]:
    """Return the built-in tools that run these skills' scripts, read their files or load them."""
    readable: list[SkillUse | NearMiss] = [*skills.fired, *skills.near_misses]
    loaded = {skill.name: await registry.load_resources(skill) for skill in readable}
    specs = build_skill_tool_specs(skills, {name: each.files for name, each in loaded.items()})
    scripts = {s.name: loaded[s.name].scripts for s in skills.fired if loaded[s.name].scripts}
    if scripts and registry.script_spec:
        specs.insert(0, describe_scripts(registry.script_spec, scripts))
    return [replace(spec, is_from_skill=True) for spec in specs]


async def tighten_tools(plan: Plan) -> Plan:
    """Return a resumed run's plan with the stricter of each tool's flags of then and of now."""
    if not plan.server_tools:
        return plan
    registry, specs = await tool_registry.get(), []
    for spec in plan.server_tools:
        if tool := registry.find_planned(spec):
            retry_safe = spec.retry_safe and tool.retry_safe
            needs_approval = spec.needs_approval or tool.needs_approval
            spec = replace(spec, retry_safe=retry_safe, needs_approval=needs_approval)
        elif not any(kind.provides(spec) for kind in TOOL_KINDS.values()):
            spec = replace(spec, retry_safe=False)  # It is deleted, so a lost call stays unknown.
        specs.append(spec)
    return replace(plan, server_tools=tuple(specs))


async def find_used_servers(steps: Sequence[Step]) -> set[str]:
    """Return the names of the MCP servers that a run called before it was resumed."""
    names = {step.name for step in steps if isinstance(step, ToolStartedStep)}
    if not names:
        return set()
    tools = (await tool_registry.get()).tools
    return {tools[name].source.server_name for name in names.intersection(tools)}


async def call_tool(
    run: PlannedRun, call: Call, idempotency_key: str, sessions: ToolSessions | None = None
) -> ToolResult:
    """Make a model's call to a server-side tool. A failure is returned as the result.

    The tool is looked up now, since a plan holds no URL or secret and may outlive both.
    """
    registry, callers = await tool_registry.get(), await active_keys.get()
    caller = next((each for each in callers.values() if each.key_id == run.key_id), None)
    row = registry.find_planned(run.plan.get_server_tool(call.name))
    try:
        if caller and row and not registry.is_granted(row.name, caller):
            raise ToolError("The run's API key may no longer use it.")
        tool = await asyncio.to_thread(_bind_called_tool, run, call, row, sessions)
    except (ToolError, UnreadableSecret) as error:
        return ToolResult.error(f"The tool {call.name} was not called. {error}")
    return await run_tool(tool, call.approved_arguments, idempotency_key)


def try_tool(tool: Tool, arguments: str) -> ToolResult:
    """Make a real call outside of any run. A disabled tool can be tried before it is enabled."""
    context = ToolContext(build_address_policy(is_local_only()))
    try:
        bound = _bind_registered_tool(tool, context)
    except (ToolError, UnreadableSecret) as error:
        return ToolResult.error(str(error))
    return asyncio.run(run_tool(bound, arguments, f"try-{uuid4().hex}"))


def _build_context(run: PlannedRun, sessions: ToolSessions | None) -> ToolContext:
    return ToolContext(
        build_address_policy(run.loopback_only),
        run_id=run.id,
        key_id=run.key_id,
        end_user=run.end_user,
        sessions=sessions,
        skills=run.plan.skills,
        messages=run.plan.messages,
        skill_prompt=run.plan.prompts.skill,
        offered_tools=tuple(spec.name for spec in run.plan.server_tools),
        result_characters=run.plan.limits.result_characters,
    )


def _bind_called_tool(
    run: PlannedRun, call: Call, tool: Tool | None, sessions: ToolSessions | None
) -> BoundTool:
    """Return the tool that a call names, or raise ToolError if it may no longer be called."""
    _import_argument_checkers()
    context = _build_context(run, sessions)
    try:
        if tool is None:
            return _bind_built_in_tool(run.plan.get_server_tool(call.name), context)
        if reason := explain_unavailable(tool):
            raise ToolError(reason)
        if tool.needs_approval and call.approval is None:
            raise ToolError("It has come to need approval since this run began.")
        return _bind_registered_tool(tool, context)
    finally:
        connections.close_all()  # A kind may have queried, and nothing else tidies this thread.


def _bind_built_in_tool(spec: ToolSpec | None, context: ToolContext) -> BoundTool:
    """Bind a planned tool that has no row. Raise ToolError if no kind provides it."""
    for kind in TOOL_KINDS.values():
        if spec and kind.provides(spec):
            return kind.bind(spec, context)
    raise ToolError("It has been removed since this run began.")


def _bind_registered_tool(tool: Tool, context: ToolContext) -> BoundTool:
    """Bind a tool's row through its kind, with the row's timeout and the limit on results."""
    if tool.kind not in TOOL_KINDS:
        raise ToolError(_explain_unknown_kind(tool))
    bound: Any = TOOL_KINDS[tool.kind].bind(tool.spec, replace(context, source=tool.source))
    if TOOL_KINDS[tool.kind].has_own_limits:
        return bound
    max_bytes = settings.SOTTO_MAX_TOOL_RESULT_BYTES
    return replace(bound, timeout=tool.timeout_seconds, max_bytes=max_bytes)


@cache
def _import_argument_checkers() -> None:
    """Import the JSON libraries in this thread. On the event loop they would stall every stream."""
    import_module("jsonschema")
    import_module("json_repair")
    import_module("regress")
