"""Finding the runs behind the replies in a request's history.

That joins the request to their conversation, and brings back what clients drop or never saw:
reasoning, the provider's opaque data, and server-side tool rounds.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

from django.db import connection

from sotto_app.core.history import Fingerprint
from sotto_app.core.steps import Step
from sotto_app.core.turns import Turn, turns_behind
from sotto_app.models import StoredStep
from sotto_app.services.runs.storage import replays

BATCH = 500

# The ORM takes several times longer to build this query than the database takes to answer it.
_REPLIES = """
    SELECT reply.fingerprint, reply.run_id, reply.branch, reply.restorable, run.conversation,
        run.keeps_text
    FROM sotto_app_reply reply JOIN sotto_app_run run ON run.id = reply.run_id
    WHERE reply.fingerprint IN ({})
"""


@dataclass(frozen=True, slots=True)
class Earlier:
    conversation: UUID | None = None
    turns: dict[int, Sequence[Turn]] = field(default_factory=dict)


class _Found(NamedTuple):
    run_id: UUID
    branch: int
    restorable: bool
    conversation: UUID
    keeps_text: bool


def find_earlier(fingerprint: Fingerprint, before: UUID) -> Earlier:
    """Where several runs gave the same reply to the same history, the last one counts."""
    found: dict[int, _Found] = {}
    for digest, reply in sorted(_replies(list(fingerprint.replies))):
        if reply.run_id < before:
            found[fingerprint.replies[digest]] = reply
    if not found:
        return Earlier()
    restorable = {index: reply for index, reply in found.items() if reply.restorable}
    steps = _steps([reply.run_id for reply in restorable.values() if reply.keeps_text])
    if sealed := [reply.run_id for reply in restorable.values() if not reply.keeps_text]:
        steps |= replays.steps_of(sealed)
    turns = {
        index: turns_behind(steps[reply.run_id], reply.branch)
        for index, reply in restorable.items()
        if reply.run_id in steps
    }
    return Earlier(found[max(found)].conversation, dict(turns))


def _replies(digests: list[str]) -> Iterator[tuple[str, _Found]]:
    with connection.cursor() as cursor:
        for start in range(0, len(digests), BATCH):
            batch = digests[start : start + BATCH]
            cursor.execute(_REPLIES.format(",".join(["%s"] * len(batch))), batch)
            for digest, run_id, branch, restorable, conversation, keeps_text in cursor.fetchall():
                run_id, conversation = UUID(str(run_id)), UUID(str(conversation))
                yield digest, _Found(run_id, branch, restorable, conversation, keeps_text)


def _steps(run_ids: list[UUID]) -> dict[UUID, list[Step]]:
    steps = defaultdict(list)
    for start in range(0, len(run_ids), BATCH):
        for row in StoredStep.objects.filter(run__in=run_ids[start : start + BATCH]):
            steps[row.run_id].append(row.as_step())
    return steps
