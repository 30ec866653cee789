"""The full-text index: FTS5 on SQLite, and a GIN index on PostgreSQL.

Whoever deletes runs calls `forget` first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connection
from django.db.models import BooleanField, QuerySet
from django.db.models.expressions import RawSQL

from sotto_app.core.messages import Message, text_of
from sotto_app.models import Run, SearchEntry, StoredMessage, StoredStep
from sotto_app.runtime import codec
from sotto_app.services.review.words import words_in
from sotto_app.services.runs.storage.bulk import insert

MOST_CHARACTERS = 2_000_000  # of one run's text
MOST_BYTES = 400_000  # of one run's distinct words; a tsvector holds 1 MB
SEARCHED_STEPS = ("answer", "remark", "thinking", "tool_call", "error")
SEARCHED_ROLES = ("user", "tool")

# Walks back from each run's last message, for as long as the condition holds. A large body may
# hold images, so it is left to be read by itself.
_MESSAGES = """
    WITH RECURSIVE walk(run_id, id, parent_id, depth) AS (
        SELECT run.id, message.id, message.parent_id, 1
        FROM sotto_app_run run JOIN sotto_app_message message ON message.id = run.last_message_id
        WHERE run.id IN ({runs})
        UNION ALL
        SELECT walk.run_id, message.id, message.parent_id, walk.depth + 1
        FROM walk JOIN sotto_app_message message ON message.id = walk.parent_id WHERE {condition}
    )
    SELECT run_id, message.id, CASE WHEN length(body) < 50000 THEN body END
    FROM walk JOIN sotto_app_message message ON message.id = walk.id ORDER BY depth
"""
_IS_NEW = "(SELECT 1 FROM sotto_app_run WHERE last_message_id = message.id LIMIT 1) IS NULL"
_WAS_NEW = "walk.depth < (SELECT messages FROM sotto_app_searchentry WHERE run_id = walk.run_id)"
_HAS_STEMS = "sotto_split(stems) @> NULLIF(tsvector_to_array(to_tsvector('sotto', %s)), '{}')"


class Document(NamedTuple):
    words: str
    messages: int


def documents_of(run_ids: Collection[UUID], condition: str = _IS_NEW) -> dict[UUID, Document]:
    """What is new in each run: its steps, and the messages since its conversation's last run."""
    messages = defaultdict(list)
    with connection.cursor() as cursor:
        statement = _MESSAGES.format(runs=",".join(["%s"] * len(run_ids)), condition=condition)
        cursor.execute(statement, [_as_stored(id) for id in run_ids])
        for run_id, id, body in cursor.fetchall():
            message = codec.loads(body) if body else _large_message(id)
            text = text_of(message) if message.get("role") in SEARCHED_ROLES else ""
            messages[UUID(str(run_id))].append(text[:MOST_CHARACTERS])
    written = defaultdict(list)
    steps = StoredStep.objects.filter(run__in=run_ids, type__in=SEARCHED_STEPS)
    for run_id, body in steps.order_by("-run_id", "-position").values_list("run", "body"):
        written[run_id].append(body.get("text", ""))
    return {id: Document(_joined(written[id] + messages[id]), len(messages[id])) for id in run_ids}


def _large_message(id: str) -> Message:
    return StoredMessage.objects.filter(id=id).values_list("body", flat=True).first() or {}


def _joined(texts: Iterable[str]) -> str:
    words = " ".join(words_in("\n".join(texts)[:MOST_CHARACTERS]))
    return words.encode()[:MOST_BYTES].decode(errors="ignore")


def _as_stored(run_id: UUID) -> Any:
    return Run._meta.pk.get_db_prep_value(run_id, connection)


def add(documents: Mapping[UUID, Document]) -> None:
    """Call this in a transaction. Entries are numbered in the order given."""
    if connection.vendor == "postgresql":
        statement = """
            INSERT INTO sotto_app_searchentry (run_id, messages, stems)
            SELECT id, messages,
                array_to_string(tsvector_to_array(to_tsvector('sotto', words)), ' ')
            FROM unnest(%s::uuid[], %s::text[], %s::int[]) AS new(id, words, messages)
        """
        with connection.cursor() as cursor:
            cursor.execute(
                statement, [list(documents), *map(list, zip(*documents.values(), strict=True))]
            )
        return
    insert(SearchEntry, [{"run_id": id, "messages": new.messages} for id, new in documents.items()])
    _write_to_fts(None, documents)


def forget(run_ids: Collection[UUID]) -> None:
    """Take a batch of runs out of the index, while their steps and messages are still stored."""
    entries = SearchEntry.objects.filter(run__in=run_ids)
    # An FTS5 table that keeps no text must be told which words to drop.
    if connection.vendor == "sqlite" and (indexed := list(entries.values_list("run", flat=True))):
        _write_to_fts("delete", documents_of(indexed, _WAS_NEW))
    entries.delete()


def _write_to_fts(command: str | None, documents: Mapping[UUID, Document]) -> None:
    entries = SearchEntry.objects.filter(run__in=documents).order_by("id").values_list("id", "run")
    statement = "INSERT INTO sotto_app_search (sotto_app_search, rowid, words) VALUES (%s, %s, %s)"
    with connection.cursor() as cursor:
        cursor.executemany(statement, [(command, id, documents[run].words) for id, run in entries])


def entries_with(words: list[str], first: int, last: int) -> QuerySet[SearchEntry]:
    """Those of the entries numbered `first` to `last` that have all the words."""
    if connection.vendor == "postgresql":
        has_words = RawSQL(_HAS_STEMS, [" ".join(words)], BooleanField())
        return SearchEntry.objects.filter(has_words, id__range=(first, last))
    statement = "SELECT rowid FROM sotto_app_search(%s) WHERE rowid BETWEEN %s AND %s"
    query = " ".join(f'"{word}"' for word in words)
    return SearchEntry.objects.filter(id__in=RawSQL(statement, [query, first, last]))
