"""Checking the fields of a request. Each refusal names the field.

These are plain functions, since a serializer for each message costs more than all else together.
"""

import re
from collections.abc import Collection
from typing import Any
from uuid import UUID

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json

MAX_COUNT = 2**31 - 1

_WORDS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}
_REPLY_PREFIX = re.compile(r"^(chatcmpl-|resp_|msg_)")


def parse_run_id(text: str) -> UUID:
    """Read a run's id, or the id that a client got with the run's reply. Raise ValueError."""
    return UUID(_REPLY_PREFIX.sub("", text.strip()))


def invalid(param: str, requirement: str) -> RequestError:
    return RequestError(f"'{param}' {requirement}.", param=param, code="invalid_value")


def over_limit(param: str, limit: int, setting: str) -> RequestError:
    return invalid(param, f"has more than the limit of {limit:,} entries ({setting})")


def optional(source: Json, name: str, kind: type, at: str = "") -> Any:
    """Return the field's value, or None. As at OpenAI, null means the same as absent."""
    value = source.get(name)
    if value is not None and type(value) is not kind:
        raise invalid(at + name, f"must be {_WORDS[kind]}")
    return value


def required(source: Json, name: str, kind: type, at: str = "") -> Any:
    if type(value := source.get(name)) is kind:
        return value
    optional(source, name, kind, at)  # It refuses a value of another type.
    message = f"'{at}{name}' is required."
    raise RequestError(message, param=at + name, code="missing_required_parameter")


def require_object(value: object, param: str) -> Json:
    if not isinstance(value, dict):
        raise invalid(param, "must be an object")
    return value


def read_whole_number(
    source: Json, name: str, minimum: int, maximum: int = MAX_COUNT, at: str = ""
) -> int | None:
    value = source.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or not minimum <= value <= maximum or value != int(value):
        span = f"of {minimum} or more" if maximum == MAX_COUNT else f"from {minimum} to {maximum:,}"
        raise invalid(at + name, f"must be a whole number {span}")
    return int(value)


def read_choice(source: Json, name: str, choices: Collection[str], at: str = "") -> str | None:
    value = source.get(name)
    if value is not None and (type(value) is not str or value not in choices):
        raise invalid(at + name, f"must be one of: {', '.join(choices)}")
    return value


def require_strings(value: object, param: str, limit: int, requirement: str) -> list[str]:
    if not isinstance(value, list) or not all(type(item) is str for item in value):
        raise invalid(param, requirement)
    if len(value) > limit:
        raise invalid(param, f"may have at most {limit} entries")
    return value


def unsupported_tool(kind: str) -> RequestError:
    message = (
        f"This request cannot have a '{kind[:100]}' tool, so 'tool_choice' cannot demand it. "
        "Sotto runs the tools of its own that are named in 'server_tools'."
    )
    return RequestError(message, param="tool_choice.type", code="unsupported_tool")
