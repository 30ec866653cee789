"""Making a run's call to a server-side tool."""

from sotto_app.core.equipment import ToolResult
from sotto_app.core.turns import Call
from sotto_app.runtime import demo
from sotto_app.services.runs.planned import PlannedRun


async def call_tool(run: PlannedRun, call: Call, idempotency_key: str) -> ToolResult:
    from sotto_app.tools.python import PythonTool
    from sotto_app.tools.running import run_tool

    tool = PythonTool(demo.TOOL, demo.count_words)
    return await run_tool(tool, call.approved_arguments, idempotency_key)
