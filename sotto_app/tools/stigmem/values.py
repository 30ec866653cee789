"""Checking what a model sends, because a node stores a mistyped value as some other value."""

from datetime import UTC, datetime

from sotto_app.core.messages import Json
from sotto_app.tools.tool import ToolError

_JSON_TYPES = {"number": (int, float), "boolean": (bool,)}


def storable_value(value: Json) -> Json:
    """The value in a form that the node reads back unchanged."""
    kind, content = value["type"], value.get("v")
    if kind == "null":
        if content is not None:
            raise ToolError('A value of type null takes no "v".')
        return {"type": "null", "v": None}
    if type(content) not in _JSON_TYPES.get(kind, (str,)):
        expected = kind if kind in _JSON_TYPES else "string"
        raise ToolError(f'A value of type {kind} needs a JSON {expected} in "v", not {content!r}.')
    if kind == "number" and float(value["v"]) != content:
        raise ToolError("That number has too many digits to keep exactly. Store it as a string.")
    if kind == "datetime":
        utc_time(value["v"], "A datetime value")
    if kind == "ref" and "://" not in value["v"] and not value["v"].startswith("urn:"):
        kind = "string"  # The node reads a ref such as user:dana back as null.
    return {"type": kind, "v": content}


def utc_time(text: str, name: str) -> str:
    """An ISO 8601 time as the node writes its own, since it compares times as text."""
    try:
        moment = datetime.fromisoformat(text.strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        raise ToolError(
            f"{name} must be in ISO 8601, such as 2030-01-31T09:00:00Z, not {text!r}."
        ) from None


def entity_name(text: str) -> str:
    """The name under which the node stores an entity or a source."""
    return "-".join(text.lower().split())
