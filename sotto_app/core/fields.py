"""Checking the fields of a request. Each refusal names the field.

These are plain functions, since a serializer for each message costs more than all else together.
"""

from collections.abc import Collection
from typing import Any

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json

LARGEST_COUNT = 2**31 - 1

_WORDS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


def invalid(param: str, requirement: str) -> RequestError:
    return RequestError(f"'{param}' {requirement}.", param=param, code="invalid_value")


def over_limit(param: str, limit: int, setting: str) -> RequestError:
    return invalid(param, f"has more than the limit of {limit:,} entries ({setting})")


def optional(source: Json, name: str, kind: type, at: str = "") -> Any:
    """The field's value, or None. As at OpenAI, null means the same as absent."""
    value = source.get(name)
    if value is not None and type(value) is not kind:
        raise invalid(at + name, f"must be {_WORDS[kind]}")
    return value


def required(source: Json, name: str, kind: type, at: str = "") -> Any:
    value = optional(source, name, kind, at)
    if value is None:
        message = f"'{at}{name}' is required."
        raise RequestError(message, param=at + name, code="missing_required_parameter")
    return value


def entry(value: object, param: str) -> Json:
    if not isinstance(value, dict):
        raise invalid(param, "must be an object")
    return value


def whole_number(
    source: Json, name: str, least: int, most: int = LARGEST_COUNT, at: str = ""
) -> int | None:
    value = source.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        span = f"of {least} or more" if most == LARGEST_COUNT else f"from {least} to {most:,}"
        raise invalid(at + name, f"must be a whole number {span}")
    return int(value)


def one_of(source: Json, name: str, choices: Collection[str], at: str = "") -> str | None:
    value = source.get(name)
    if value is not None and (type(value) is not str or value not in choices):
        raise invalid(at + name, f"must be one of: {', '.join(choices)}")
    return value


def strings(value: object, param: str, most: int, requirement: str) -> list[str]:
    if not isinstance(value, list) or not all(type(item) is str for item in value):
        raise invalid(param, requirement)
    if len(value) > most:
        raise invalid(param, f"may have at most {most} entries")
    return value
