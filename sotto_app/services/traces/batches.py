"""Dividing stored runs into groups that are quick to index, export or delete."""

from collections import Counter
from collections.abc import Iterator, Sequence
from uuid import UUID

from django.db import connection

from sotto_app.services.platform import database

MAX_TRANSACTION_BYTES = 1_000_000  # of the runs that are indexed or deleted together
SHARED_WEIGHT = 0.2  # A group reads shared messages once, but each run has their words indexed.

# What each run added: its steps, its last message, a set-up of its own, and the messages between
# the run before it and its last. Only those come with the id of the newest of them, since runs may
# share them. A row counts for 100 bytes more than its text.
_SIZES = """
    WITH RECURSIVE chosen AS (
        SELECT run.id, run.setup_id, message.parent_id, length(message.body) AS size
        FROM sotto_app_run run LEFT JOIN sotto_app_message message ON message.id = last_message_id
        WHERE run.id IN ({})
    ), added(newest, parent_id, size) AS (
        SELECT DISTINCT parent_id, parent_id, 0 FROM chosen
        UNION ALL
        SELECT added.newest, message.parent_id, length(message.body) + 100
        FROM added JOIN sotto_app_message message ON message.id = added.parent_id
        WHERE (SELECT 1 FROM sotto_app_run WHERE last_message_id = message.id LIMIT 1) IS NULL
    )
    SELECT chosen.id, total.size, total.newest FROM chosen
    JOIN (SELECT newest, sum(size) AS size FROM added GROUP BY newest) total
        ON total.newest = chosen.parent_id
    UNION ALL
    SELECT id, COALESCE(size, 0) + 100, NULL FROM chosen
    UNION ALL
    SELECT run_id, sum(length(body) + 100), NULL FROM sotto_app_step
    WHERE run_id IN (SELECT id FROM chosen) GROUP BY run_id
    UNION ALL
    SELECT chosen.id, length(setup.body), NULL
    FROM chosen JOIN sotto_app_setup setup ON setup.id = chosen.setup_id
    WHERE (SELECT 1 FROM sotto_app_run WHERE setup_id = setup.id AND id < chosen.id LIMIT 1) IS NULL
"""


def split_by_size(run_ids: Sequence[UUID]) -> Iterator[list[UUID]]:
    """Yield the runs, in order, in groups that are quick to index or delete in one transaction."""
    if not run_ids:
        return
    own = Counter[UUID]()
    histories: dict[UUID, tuple[str, int]] = {}
    with connection.cursor() as cursor:
        listed = database.list_ids(run_ids)
        cursor.execute(_SIZES.format(listed.sql), listed.params)
        for run_id, size, history in cursor.fetchall():
            if history:
                histories[UUID(str(run_id))] = (history, size)
            else:
                own[UUID(str(run_id))] += size
    group: list[UUID] = []
    seen: set[str] = set()
    total = 0.0
    for run_id in run_ids:
        history, size = histories.get(run_id, ("", 0))
        weight = SHARED_WEIGHT if history in seen else 1
        total += own[run_id] + size * weight
        if group and total > MAX_TRANSACTION_BYTES:
            yield group
            database.yield_to_writers()
            group, seen, total = [], set(), own[run_id] + size
        group.append(run_id)
        seen.add(history)
    yield group
