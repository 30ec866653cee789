"""The full-text index (FTS5 on SQLite, GIN on PostgreSQL), and the queue of runs that feeds it.

Ended runs are indexed, counted and sampled for judges away from the request path. A worker does
this whenever a batch has gathered. A page that reads the index or the tallies does the last few
itself, so it shows a run that ended a moment ago.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from time import monotonic
from typing import NamedTuple
from uuid import UUID

from django.db import connection, transaction
from django.db.models import BooleanField, Exists, OuterRef, QuerySet
from django.db.models.expressions import RawSQL

from sotto_app.core import codec
from sotto_app.core.messages import Message, extract_text
from sotto_app.models import Revision, Run, SearchEntry, StoredMessage, StoredStep, UnindexedRun
from sotto_app.services.platform import database
from sotto_app.services.platform.database import insert_rows, list_ids
from sotto_app.services.platform.process import PeriodicTimer
from sotto_app.services.review import scores, sessions, statistics
from sotto_app.services.traces.batches import split_by_size

BATCH = 200
# A web process has requests to serve, so it steps in only when no worker is keeping up.
WEB_BACKLOG = 10 * BATCH
PAUSE_SECONDS = 1
PAGE_WAIT_SECONDS = 5
MERGE_PAGES = 250  # of 4 KB, in one transaction

MAX_CHARACTERS = 2_000_000  # of one run's text
MAX_BYTES = 400_000  # of one run's distinct words; a tsvector holds 1 MB
SEARCHED_STEPS = ("answer", "remark", "thinking", "tool_call", "error")
SEARCHED_ROLES = ("user", "tool")

# Walks back from the runs' last messages, and visits a shared message once. A run that is indexed
# goes as far as it did then, and any other as far as the run before it. A large body may hold
# images, so it is left to be read by itself.
_ENDS_RUN = "(SELECT 1 FROM sotto_app_run WHERE last_message_id = message.id LIMIT 1) IS NOT NULL"
_MESSAGES = f"""
    WITH RECURSIVE walk(id, parent_id, remaining) AS (
        SELECT message.id, message.parent_id, entry.messages - 1
        FROM sotto_app_run run JOIN sotto_app_message message ON message.id = run.last_message_id
        LEFT JOIN sotto_app_searchentry entry ON entry.run_id = run.id WHERE run.id IN ({{}})
        UNION
        SELECT message.id, message.parent_id, walk.remaining - 1
        FROM walk JOIN sotto_app_message message ON message.id = walk.parent_id
        WHERE COALESCE(walk.remaining > 0, NOT ({_ENDS_RUN}))
    )
    SELECT message.id, message.parent_id, {_ENDS_RUN}, CASE WHEN length(body) < 50000 THEN body END
    FROM walk JOIN sotto_app_message message ON message.id = walk.id
"""
_HAS_STEMS = "sotto_split(stems) @> NULLIF(tsvector_to_array(to_tsvector('sotto', %s)), '{}')"

MAX_WORD_LENGTH = 64

_ACCENTS = re.compile("[\u0300-\u036f]")
# These scripts put no spaces between words, so each letter and each pair of letters counts as one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]+")
_WORD = re.compile(r"(?:[^\W_]|[\u0900-\u0963\u0966-\u0dff])+")  # Indic vowel signs are not \w.
_ASCII_WORD = re.compile("[a-z0-9]+")


def catch_up(seconds: float = PAGE_WAIT_SECONDS, batch: int = BATCH) -> None:
    """Index the queued runs, the oldest first, for at most about this long."""
    deadline = monotonic() + seconds
    while ids := list(_list_waiting()[:batch]):
        for group in split_by_size(ids):
            _index_batch(group)
            if monotonic() > deadline:
                return
        if len(ids) < batch:
            return


def count_old_runs(seconds: float = PAGE_WAIT_SECONDS) -> None:
    """Add runs from before sessions to their sessions, for at most about this long."""
    deadline = monotonic() + seconds
    while monotonic() < deadline and (rows := sessions.inspect_old_runs(BATCH)):
        with transaction.atomic():
            lock_index()
            sessions.add_to_sessions(rows)


def is_behind(runs: int = BATCH) -> bool:
    return bool(_list_waiting()[runs - 1 : runs])


def make_timer(backlog: int = BATCH) -> PeriodicTimer:
    """Return a timer that catches up whenever this many runs wait."""

    def keep_up() -> None:
        if is_behind(backlog):
            catch_up(PAUSE_SECONDS)
        elif backlog < WEB_BACKLOG:  # A web process leaves this to the workers.
            count_old_runs(PAUSE_SECONDS)

    return PeriodicTimer("Indexing runs", partial(database.in_thread, keep_up), PAUSE_SECONDS)


def _list_waiting() -> "QuerySet[UnindexedRun, UUID]":
    unfinished = Run.objects.filter(id=OuterRef("run"), status__in=Run.UNFINISHED)
    ended = UnindexedRun.objects.filter(~Exists(unfinished)).order_by("run_id")
    return ended.values_list("run", flat=True)


def lock_index() -> None:
    """Take the indexing lock for this transaction: a tally is read, added to and written back."""
    Revision.objects.select_for_update().get_or_create(topic="indexing")


def fill_gaps() -> int:
    """Index the runs that came from another database without their entries, and count them."""
    counted = ~Exists(UnindexedRun.objects.filter(run=OuterRef("id")))
    missing = Run.objects.filter(counted, search_entry=None).order_by("id")
    count, last = 0, UUID(int=0)
    while ids := list(missing.filter(id__gt=last).values_list("id", flat=True)[:BATCH]):
        for group in split_by_size(ids):
            with transaction.atomic():
                lock_index()
                if still := list(missing.filter(id__in=group).values_list("id", flat=True)):
                    _add_documents(_build_documents(still))
            count += len(still)
        last = ids[-1]
    return count


def _index_batch(ids: list[UUID]) -> None:
    documents = _build_documents(ids)
    session_rows = sessions.inspect_runs(ids)
    with transaction.atomic():
        lock_index()
        waiting = UnindexedRun.objects.filter(run__in=list_ids(ids))
        if still := sorted(waiting.select_for_update().values_list("run", flat=True)):
            # A response may have been deleted since its words were read.
            if redacted := Run.objects.filter(id__in=list_ids(still), keeps_text=False).only("id"):
                documents |= _build_documents([run.id for run in redacted])
            _add_documents({id: documents[id] for id in still})
            statistics.add_to_tallies(still)
            sessions.add_to_sessions(session_rows)
            scores.queue_scores(still)
            waiting.delete()


class Document(NamedTuple):
    words: str
    messages: int


class _Message(NamedTuple):
    text: str
    parent_id: str | None
    ends_run: bool


def _build_documents(run_ids: Collection[UUID]) -> dict[UUID, Document]:
    find_words = cache(_find_distinct_words)  # Runs often begin with the same messages.
    return {
        id: Document(_join_words(written + messages, find_words), len(messages))
        for id, (written, messages) in _load_texts(run_ids).items()
    }


def _load_texts(run_ids: Collection[UUID]) -> dict[UUID, tuple[list[str], list[str]]]:
    """Return each run's new texts: its steps, and the messages since the run before it."""
    listed, found = list_ids(run_ids), _load_messages(run_ids)
    runs = Run.objects.filter(id__in=listed)
    messages = {
        id: _list_new_texts(found, last, count)
        for id, last, count in runs.values_list("id", "last_message", "search_entry__messages")
    }
    written = defaultdict(list)
    steps = StoredStep.objects.filter(run__in=listed, type__in=SEARCHED_STEPS)
    for run_id, body in steps.order_by("-run_id", "-position").values_list("run", "body"):
        written[run_id].append(body.get("text", ""))
    return {id: (written[id], messages.get(id, [])) for id in run_ids}


def _load_messages(run_ids: Collection[UUID]) -> dict[str | None, _Message]:
    found, listed = {}, list_ids(run_ids)
    with connection.cursor() as cursor:
        cursor.execute(_MESSAGES.format(listed.sql), listed.params)
        for id, parent_id, ends_run, body in cursor.fetchall():
            message = codec.loads(body) if body else _load_large_message(id)
            text = extract_text(message) if message.get("role") in SEARCHED_ROLES else ""
            found[id] = _Message(text[:MAX_CHARACTERS], parent_id, ends_run)
    return found


def _list_new_texts(
    found: Mapping[str | None, _Message], last: str | None, count: int | None
) -> list[str]:
    """Return `count` texts, the last first. Without a count, stop at the run before."""
    texts: list[str] = []
    message = found.get(last)
    while message and len(texts) != count:
        if count is None and texts and message.ends_run:
            break
        texts.append(message.text)
        message = found.get(message.parent_id)
    return texts


def _load_large_message(id: str) -> Message:
    return StoredMessage.objects.filter(id=id).values_list("body", flat=True).first() or {}


def _join_words(texts: Iterable[str], find_words: Callable[[str], dict[str, None]]) -> str:
    """Return the texts' distinct words. FTS5 drops an entry only if it gets the same ones again."""
    words: dict[str, None] = {}
    room = MAX_CHARACTERS
    for text in texts:
        words |= find_words(text[: max(room, 0)])
        room -= len(text) + 1
    joined = " ".join(word[:MAX_WORD_LENGTH] for word in words)
    return joined.encode()[:MAX_BYTES].decode(errors="ignore")


def _add_documents(documents: Mapping[UUID, Document]) -> None:
    """Add the documents, numbered in the order given. Call this in a transaction."""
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
    insert_rows(
        SearchEntry, [{"run_id": id, "messages": new.messages} for id, new in documents.items()]
    )
    _write_to_fts(None, documents)


def forget(run_ids: Collection[UUID]) -> bool:
    """Take runs out of the index, before their text is deleted. Tell whether any was in it."""
    entries = SearchEntry.objects.filter(run__in=run_ids)
    # An FTS5 table that keeps no text must be told which words to drop.
    if connection.vendor == "sqlite" and (indexed := list(entries.values_list("run", flat=True))):
        _write_to_fts("delete", _build_documents(indexed))
    return bool(entries.delete()[0])


def drop_forgotten_words() -> None:
    """Rewrite SQLite's index, in short transactions. Until then it holds the words of `forget`."""
    if connection.vendor != "sqlite":
        return
    command = "INSERT INTO sotto_app_search (sotto_app_search, rank) VALUES (%s, %s)"
    with connection.cursor() as cursor:
        with transaction.atomic():
            cursor.execute(command, ["usermerge", 2])  # or new segments could end the merge early
            cursor.execute(command, ["merge", -MERGE_PAGES])  # Negative: merge all the segments.
            _remove_empty_levels()
        while True:
            before = connection.connection.total_changes
            cursor.execute(command, ["merge", MERGE_PAGES])
            if connection.connection.total_changes - before < 2:  # FTS5's sign of no work left
                return
            database.yield_to_writers()


def _remove_empty_levels() -> None:
    """Work around SQLite 3.40, where each merge of all segments adds two empty levels to the index.

    After a thousand merges it would report the index as malformed. The index's structure record is
    a cookie of four bytes, the number of levels, and then two zero bytes for each empty level.
    """
    with connection.cursor() as cursor:
        (record,) = cursor.execute(
            "SELECT block FROM sotto_app_search_data WHERE id = 10"
        ).fetchone()
        levels, gap = record[4], record.find(bytes(2 * 70), 5)
        if gap > 0 and levels < 128:  # A larger number would take more than one byte.
            record = record[:4] + bytes([levels - 50]) + record[5:gap] + record[gap + 2 * 50 :]
            cursor.execute("UPDATE sotto_app_search_data SET block = %s WHERE id = 10", [record])


def _write_to_fts(command: str | None, documents: Mapping[UUID, Document]) -> None:
    added = SearchEntry.objects.filter(run__in=list_ids(documents))
    entries = added.order_by("id").values_list("id", "run")
    statement = "INSERT INTO sotto_app_search (sotto_app_search, rowid, words) VALUES (%s, %s, %s)"
    with connection.cursor() as cursor:
        cursor.executemany(statement, [(command, id, documents[run].words) for id, run in entries])


def match_entries(words: list[str], first: int, last: int) -> QuerySet[SearchEntry]:
    """Return the entries numbered `first` to `last` that have all the words."""
    if connection.vendor == "postgresql":
        has_words = RawSQL(_HAS_STEMS, [" ".join(words)], BooleanField())
        return SearchEntry.objects.filter(has_words, id__range=(first, last))
    statement = "SELECT rowid FROM sotto_app_search(%s) WHERE rowid BETWEEN %s AND %s"
    query = " ".join(f'"{word}"' for word in words)
    return SearchEntry.objects.filter(id__in=RawSQL(statement, [query, first, last]))


def filter_by_phrases(run_ids: list[UUID], phrases: list[str]) -> list[UUID]:
    """Return the indexed runs that hold every phrase. The index has no word order, so read them."""
    if not run_ids:
        return []
    wanted = [_normalize_phrase(phrase) for phrase in phrases]
    found = []
    for id, (written, messages) in _load_texts(run_ids).items():
        text = "|".join(_normalize_phrase(each[:MAX_CHARACTERS]) for each in written + messages)
        if all(phrase in text for phrase in wanted):
            found.append(id)
    return found


def _normalize_phrase(text: str) -> str:
    words = _find_words(text, lambda letters: f" {' '.join(letters[0])} ")
    return f" {' '.join(words)} "


def split_words(text: str) -> list[str]:
    """Return the text's distinct words, in lower case and without accents.

    Both databases are given these words, so they find the same runs, and nothing that a person
    types is ever read as a query language.
    """
    return [word[:MAX_WORD_LENGTH] for word in _find_distinct_words(text)]


def _find_distinct_words(text: str) -> dict[str, None]:
    text = " ".join(dict.fromkeys(text.split()))  # Most words repeat, and splitting is cheap.
    return dict.fromkeys(_find_words(text, _split_letters))


def _find_words(text: str, split_unspaced: Callable[[re.Match[str]], str]) -> list[str]:
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _WORD.findall(_UNSPACED.sub(split_unspaced, unicodedata.normalize("NFC", plain)))


def _split_letters(match: re.Match[str]) -> str:
    letters = match[0]
    return " ".join(["", *letters, *map(str.__add__, letters, letters[1:]), ""])
