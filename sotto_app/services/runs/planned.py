"""A run as it is before its first step: what was asked for, and the plan made from that."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from sotto_app.core.history import Fingerprint
from sotto_app.core.messages import Json, Message
from sotto_app.core.plan import Plan
from sotto_app.services.tools.policy import listens_on_loopback


@dataclass(frozen=True, slots=True)
class RunRequest:
    """A checked request, in the terms of chat completions whatever protocol it came by."""

    origin: str
    model: str
    messages: Sequence[Message]
    parameters: Json = field(default_factory=dict)
    tools: Sequence[Json] = ()
    thinking: Json = field(default_factory=dict)  # only the fields that the request set
    choices: int = 1
    streamed: bool = False
    skills: Sequence[str] | None = None  # None: by matching
    server_tools: Sequence[str] = ()
    end_user: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    details: Json = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PlannedRun:
    id: UUID
    created_at: datetime
    origin: str
    plan: Plan
    key_id: int | None
    conversation: UUID
    fingerprint: Fingerprint
    end_user: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    details: Json = field(default_factory=dict)
    loopback_only: bool = field(default_factory=listens_on_loopback)
    keeps_text: bool = True


def scope_of(key_id: int | None, end_user: str) -> str:
    """Messages and replies are shared within a scope, and never across two."""
    return f"{key_id} {len(end_user)} {end_user}"


def new_run_id() -> UUID:
    """A version 7 UUID. Ids that rise with time keep inserts at the end of each index."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 10**6)
    moment = milliseconds << 16 | 7 << 12 | nanoseconds * 4096 // 10**6
    return UUID(int=moment << 64 | 2 << 62 | int.from_bytes(os.urandom(8)) >> 2)
