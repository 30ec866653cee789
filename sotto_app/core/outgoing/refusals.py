"""Telling which refusals Sotto can mend: those about something that it added to the request.

An addition is named by its field in the request's body, or by one of the phrases below.
"""

import re
from collections.abc import Sequence

from sotto_app.core.errors import Problem

CAP_NAME = "the name max_tokens"
HEADROOM = "room for thinking in max_tokens"
REPLAY = "the earlier reasoning"
SYSTEM_ROLE = "the system role"

_COMPLAINTS = {
    CAP_NAME: r"use .?max_completion_tokens",
    HEADROOM: r"max_(\w+_)?tokens|context|output tokens",
    REPLAY: r"reasoning_content|reasoning_details|messages\b.*\breasoning",
    SYSTEM_ROLE: (
        r"(system|developer) (role|message|instruction)s? (is |are )?not (support|allow|enabl)"
        r"|not support .?system\b"
    ),
    "stream_options": r"stream_options|include_usage",
}
_OVERFLOW = re.compile(r"context.{0,12}(length|size|window)|too long|too many tokens", re.I)


def blame(added: Sequence[str], problem: Problem) -> str | None:
    """The addition that a refusal is about, if it is about one."""
    if problem.status not in (400, 422):
        return None
    for name in added:
        pattern = _COMPLAINTS.get(name) or rf"\b{re.escape(name)}\b|support thinking"
        if re.search(pattern, f"{problem.param} {problem.message}", re.I):
            return name
    return None


def overflows(problem: Problem) -> bool:
    """Whether a refusal says that the request outgrew the model's context."""
    complaint = f"{problem.code} {problem.message}"
    return problem.status in (400, 413, 422) and bool(_OVERFLOW.search(complaint))
