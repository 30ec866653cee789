"""Making a call to a server-side tool, for a run or for someone who tries it."""

import asyncio
from functools import cache
from importlib import import_module
from uuid import uuid4

from sotto_app.core.equipment import ToolResult
from sotto_app.core.turns import Call
from sotto_app.models import Memory, Tool
from sotto_app.models.fields import UnreadableSecret
from sotto_app.models.tools import BUILT_IN_NAMES
from sotto_app.runtime import demo
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.tools.binding import bind
from sotto_app.services.tools.policy import address_policy, listens_on_loopback
from sotto_app.services.tools.skill_tools import skill_tool
from sotto_app.services.tools.toolbox import toolbox, why_off
from sotto_app.tools.python import PythonTool
from sotto_app.tools.running import run_tool
from sotto_app.tools.tool import Tool as BoundTool
from sotto_app.tools.tool import ToolError


async def call_tool(run: PlannedRun, call: Call, idempotency_key: str) -> ToolResult:
    """The tool is looked up now, since a plan holds no URL or secret and may outlive both."""
    box = await toolbox.get()
    try:
        tool = await asyncio.to_thread(_tool_for, run, call, box.tools.get(call.name), box.memory)
    except (ToolError, UnreadableSecret) as error:
        return ToolResult.error(f"The tool {call.name} was not called. {error}")
    return await run_tool(tool, call.approved_arguments, idempotency_key)


def try_tool(tool: Tool, arguments: str) -> ToolResult:
    """A real call, outside any run. A disabled tool can be tried before it is turned on."""
    try:
        bound = bind(tool, toolbox.now().memory, address_policy(listens_on_loopback()))
    except (ToolError, UnreadableSecret) as error:
        return ToolResult.error(str(error))
    return asyncio.run(run_tool(bound, arguments, f"try-{uuid4().hex}"))


def _tool_for(run: PlannedRun, call: Call, tool: Tool | None, memory: Memory | None) -> BoundTool:
    _load_argument_checkers()
    planned = run.plan.server_tool(call.name)
    if planned and call.name in BUILT_IN_NAMES:
        return skill_tool(planned, run.plan)
    if tool is None and planned == demo.TOOL:
        return PythonTool(demo.TOOL, demo.count_words)
    if tool is None:
        raise ToolError("It has been removed since this run began.")
    if reason := why_off(tool):
        raise ToolError(reason)
    if tool.needs_approval and call.approval is None:
        raise ToolError("It has come to need approval since this run began.")
    return bind(tool, memory, address_policy(run.loopback_only))


@cache
def _load_argument_checkers() -> None:
    """Else the first call would import them on the event loop, and stall every open stream."""
    import_module("jsonschema")
    import_module("json_repair")
