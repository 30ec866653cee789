"""The one way to call a tool."""

import asyncio
import logging

from sotto_app.core.equipment import ToolResult
from sotto_app.tools.arguments import read_arguments
from sotto_app.tools.redaction import redact, redact_error
from sotto_app.tools.schemas import checked_arguments
from sotto_app.tools.tool import Tool, ToolError

logger = logging.getLogger(__name__)

MAX_ERROR_CHARACTERS = 4000


async def run_tool(tool: Tool, arguments: str, idempotency_key: str) -> ToolResult:
    """Call a tool with the argument text that a model wrote. Only cancellation raises."""
    deadline = asyncio.timeout(tool.timeout)
    try:
        parsed = read_arguments(arguments, may_be_cut_off=tool.spec.read_only)
        checked = checked_arguments(parsed, tool.spec.parameters)
        async with deadline:
            text = await tool.call(checked, idempotency_key)
    except (Exception, SystemExit) as error:
        message = _too_slow(tool) if deadline.expired() else _describe(tool, error)
        return ToolResult.error(redact_error(message, tool.secrets)[:MAX_ERROR_CHARACTERS])
    return ToolResult(_kept(text, tool))


def _too_slow(tool: Tool) -> str:
    message = f"The tool timed out after {tool.timeout:g} seconds."
    return message if tool.spec.read_only else f"{message} It may still have taken effect."


def _describe(tool: Tool, error: BaseException) -> str:
    if isinstance(error, ToolError):
        return str(error)
    # The exception's text and traceback may hold a secret, so the log gets only its type.
    logger.warning("Tool %s raised %s", tool.spec.name, type(error).__name__)
    return f"{type(error).__name__}: {error}"


def _kept(text: str, tool: Tool) -> str:
    encoded = text[: tool.max_bytes + 1].encode(errors="replace")
    if len(encoded) <= tool.max_bytes:
        return redact(text, tool.secrets)
    notice = f"\n[Truncated: the result is over the limit of {tool.max_bytes:,} bytes.]"
    start = encoded[: max(tool.max_bytes - len(notice), 0)].decode(errors="ignore")
    return redact(start, tool.secrets, cut_off=True) + notice
