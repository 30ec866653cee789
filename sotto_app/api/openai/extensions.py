"""The fields that both protocols share: Sotto's own three, and those that label a run."""

import json

from django.conf import settings

from sotto_app.core import fields
from sotto_app.core.messages import Json
from sotto_app.core.thinking import read_thinking
from sotto_app.models.fields import storable

SOTTO_FIELDS = ("thinking", "skills", "server_tools")
MOST_SKILLS = 100
MOST_METADATA = 64


def read_model(body: Json) -> str:
    model: str = fields.required(body, "model", str)
    if not 0 < len(model) <= 200:
        raise fields.invalid("model", "must have from 1 to 200 characters")
    return model


def read_shared_fields(body: Json, effort: str | None) -> Json:
    """Arguments for `RunRequest`. `effort` is what the protocol's own field for it says."""
    model = read_model(body)
    thinking = read_thinking(
        fields.optional(body, "thinking", dict) or {}, settings.SOTTO_MAX_TOOL_ROUNDS
    )
    end_user = fields.optional(body, "safety_identifier", str) or ""
    return {
        "model": model,
        "thinking": {"effort": effort} | thinking if effort else thinking,
        "streamed": bool(fields.optional(body, "stream", bool)),
        "skills": _skills(body.get("skills")),
        "server_tools": _server_tools(body.get("server_tools")),
        "end_user": storable((fields.optional(body, "user", str) or end_user)[:256]),
        "metadata": _metadata(fields.optional(body, "metadata", dict) or {}),
    }


def _skills(given: object) -> list[str] | None:
    if given is None or given == "auto":
        return None
    return fields.strings(given, "skills", MOST_SKILLS, 'must be "auto" or a list of skill names')


def _server_tools(given: object) -> list[str]:
    names = [] if given is None else given
    return fields.strings(
        names, "server_tools", settings.SOTTO_MAX_TOOLS, "must be a list of names"
    )


def _metadata(given: Json) -> dict[str, str]:
    """Labels to find the run by. They are Sotto's, and are not sent upstream."""
    if len(given) > MOST_METADATA:
        raise fields.invalid("metadata", f"may have at most {MOST_METADATA} entries")
    labels = {
        name: value if type(value) is str else json.dumps(value) for name, value in given.items()
    }
    if any(len(name) > 64 or len(value) > 512 for name, value in labels.items()):
        raise fields.invalid(
            "metadata", "may have names of 64 characters and values of 512 at most"
        )
    return {storable(name): storable(value) for name, value in labels.items()}
