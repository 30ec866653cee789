"""Running a tool: parsing the arguments that a model wrote, and enforcing the tool's limits."""

import asyncio
import json
import logging
import re
from contextlib import suppress
from typing import Any

from sotto_app.core.messages import Json
from sotto_app.core.plan import ToolResult
from sotto_app.tools.redaction import redact, redact_error
from sotto_app.tools.schemas import validate_arguments
from sotto_app.tools.tool import Tool, ToolError

logger = logging.getLogger(__name__)

MAX_ERROR_CHARACTERS = 4000
# Repair is slow and runs on the event loop. Longer text has to be valid as it stands.
MAX_REPAIRED_CHARACTERS = 20_000

_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)
# Before Python 3.11.5, a possessive repeat of this group runs past the closing quote.
_STRING = re.compile(r"""(["'])(?:[^"'\\]++|\\.|(?!\1).)*(\1?)""", re.DOTALL)
_PUNCTUATION = re.compile(r"""[\s{}\[\],:"'\\]""")
_DECIMALS = re.compile(r"(?<=\.)\d+")


async def run_tool(tool: Tool, arguments: str, idempotency_key: str) -> ToolResult:
    """Call a tool with the argument text that a model wrote. Only cancellation raises."""
    deadline = asyncio.timeout(tool.timeout)
    try:
        parsed = parse_arguments(arguments, may_be_cut_off=tool.spec.read_only)
        checked = validate_arguments(parsed, tool.spec.parameters)
        async with deadline:
            text = await tool.call(checked, idempotency_key)
    except (Exception, SystemExit) as error:
        if deadline.expired():
            return _build_error_result(tool, _describe_timeout(tool))
        return _build_error_result(tool, _describe_error(tool, error))
    return ToolResult(_truncate_and_redact(text, tool))


def _build_error_result(tool: Tool, message: str) -> ToolResult:
    return ToolResult.error(redact_error(message, tool.secrets)[:MAX_ERROR_CHARACTERS])


def _describe_timeout(tool: Tool) -> str:
    message = f"The tool timed out after {tool.timeout:g} seconds."
    if not tool.spec.read_only:
        message += " It may still have taken effect."
    return message


def _describe_error(tool: Tool, error: BaseException) -> str:
    """Return an exception's message for the model, and log an unexpected exception."""
    if isinstance(error, ToolError):
        return str(error)
    # The exception's text and traceback may hold a secret, so the log gets only its type.
    logger.warning("Tool %s raised %s", tool.spec.name, type(error).__name__)
    return f"{type(error).__name__}: {error}"


def _truncate_and_redact(text: str, tool: Tool) -> str:
    """Cut a result to the tool's size limit, with a notice, and mask the tool's secrets."""
    encoded = text[: tool.max_bytes + 1].encode(errors="replace")
    if len(encoded) <= tool.max_bytes:
        return redact(text, tool.secrets)
    notice = f"\n[Truncated: the result is over the limit of {tool.max_bytes:,} bytes.]"
    start = encoded[: max(tool.max_bytes - len(notice), 0)].decode(errors="ignore")
    return redact(start, tool.secrets, cut_off=True) + notice


def parse_arguments(text: str, *, may_be_cut_off: bool) -> Json:
    """Parse the JSON object that a model wrote, or raise ToolError.

    Only mistakes that cannot change its meaning are repaired. `may_be_cut_off` also allows
    closing a value that was left open.
    """
    value = _parse_json(text, may_be_cut_off)
    if isinstance(value, str):  # Some models encode the object twice.
        value = _parse_json(value, may_be_cut_off)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ToolError('The arguments must be one JSON object, such as {"name": "value"}.')
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ToolError("The arguments hold NaN or an infinite number. Send a real one.") from None
    return value


def _parse_json(text: str, may_be_cut_off: bool) -> Any:
    """Parse JSON that may be in a code fence or need repair, or raise ToolError."""
    text = _FENCE.sub("", text.strip()).strip()
    try:
        return json.loads(text or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        problem = error
    if not may_be_cut_off and _is_cut_off(text):
        raise ToolError(
            "The arguments end in the middle of a value, so the tool was not called. "
            "Send them again as complete JSON."
        )
    repaired = _repair_json(text)
    if repaired is None:
        raise ToolError(f"The arguments are not valid JSON ({problem}). Send them again.")
    return repaired


def _is_cut_off(text: str) -> bool:
    """Return whether more is missing than the last brace: `"/tmp` may have been `"/tmp/old"`."""
    if any(not string[2] for string in _STRING.finditer(text)):
        return True
    outline = _STRING.sub('"', text)
    open_objects = outline.count("{") - outline.count("}")
    if open_objects > 1 or outline.count("[") > outline.count("]"):
        return True
    return open_objects == 1 and not re.search(r'(:\s*("|true|false|null)|[}\]])\Z', outline)


def _repair_json(text: str) -> Any:
    """Return the value of invalid JSON if changing only punctuation fixes it, or else None."""
    import json_repair

    for closed in (f"{text}}}", text.removesuffix("}")):  # The commonest mistake: one brace off.
        with suppress(ValueError, RecursionError):
            return json.loads(closed, strict=False)
    if len(text) > MAX_REPAIRED_CHARACTERS:
        return None
    try:
        value = json_repair.repair_json(text, return_objects=True, strict=True)
    except (ValueError, RecursionError):
        return None
    # json-repair drops what it cannot place: it reads `2*3` as 2. Only punctuation may change.
    spellings = (json.dumps(value, ensure_ascii=escaped) for escaped in (False, True))
    if isinstance(value, dict) and _strip_formatting(text) in map(_strip_formatting, spellings):
        return json.loads(json.dumps(value))  # Joins the halves of an escaped surrogate pair.
    return None


def _strip_formatting(text: str) -> str:
    """Remove punctuation, letter case and trailing zeros, so that two spellings compare equal."""
    text = _DECIMALS.sub(lambda digits: digits[0].rstrip("0"), text)
    return _PUNCTUATION.sub("", text).lower().replace("none", "null")
