"""Reading the argument text that a model wrote, repairing only what cannot change its meaning."""

import json
import re
from contextlib import suppress
from typing import Any

from sotto_app.core.messages import Json
from sotto_app.tools.tool import ToolError

# Repair is slow and runs on the event loop. Longer text has to be valid as it stands.
MAX_REPAIRED_CHARACTERS = 20_000

_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)
_STRING = re.compile(r"""(["'])(?:\\.|(?!\1).)*+(\1?)""", re.DOTALL)
_PUNCTUATION = re.compile(r"""[\s{}\[\],:"'\\]""")
_DECIMALS = re.compile(r"(?<=\.)\d+")


def read_arguments(text: str, *, may_be_cut_off: bool) -> Json:
    """The JSON object in `text`. `may_be_cut_off` allows closing a value that was left open."""
    value = _parse(text, may_be_cut_off)
    if isinstance(value, str):  # Some models encode the object twice.
        value = _parse(value, may_be_cut_off)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ToolError('The arguments must be one JSON object, such as {"name": "value"}.')
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ToolError("The arguments hold NaN or an infinite number. Send a real one.") from None
    return value


def _parse(text: str, may_be_cut_off: bool) -> Any:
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
    repaired = _repair(text)
    if repaired is None:
        raise ToolError(f"The arguments are not valid JSON ({problem}). Send them again.")
    return repaired


def _is_cut_off(text: str) -> bool:
    """Whether more is missing than the last brace: `"/tmp` may have been `"/tmp/old"`."""
    if any(not string[2] for string in _STRING.finditer(text)):
        return True
    outline = _STRING.sub('"', text)
    open_objects = outline.count("{") - outline.count("}")
    if open_objects > 1 or outline.count("[") > outline.count("]"):
        return True
    return open_objects == 1 and not re.search(r'(:\s*("|true|false|null)|[}\]])\Z', outline)


def _repair(text: str) -> Any:
    import json_repair

    for closed in (f"{text}}}", text.removesuffix("}")):  # The commonest slip: one brace out.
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
    if isinstance(value, dict) and _substance(text) in map(_substance, spellings):
        return json.loads(json.dumps(value))  # Joins the halves of an escaped surrogate pair.
    return None


def _substance(text: str) -> str:
    text = _DECIMALS.sub(lambda digits: digits[0].rstrip("0"), text)
    return _PUNCTUATION.sub("", text).lower().replace("none", "null")
