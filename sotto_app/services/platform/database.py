"""Database access for the request path: a few fixed threads, and writes without the ORM.

A task on an event loop never queries. It hands the query to `in_thread`.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from django.conf import settings
from django.db import (
    DEFAULT_DB_ALIAS,
    Error,
    InterfaceError,
    InternalError,
    OperationalError,
    connection,
    connections,
    models,
)
from django.db.migrations.executor import MigrationExecutor
from django.db.models.expressions import RawSQL
from django.utils import timezone

from sotto_app.core import codec
from sotto_app.core.errors import SottoError
from sotto_app.core.messages import Json

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# PostgreSQL's refusal to write, after a failover or on a full disk, is an InternalError.
OUTAGE_ERRORS = (InterfaceError, InternalError, OperationalError)
PROBE_SECONDS = 0.25
RETRY_SECONDS = 0.5
MAX_ATTEMPTS = 3
MAX_PARAMETERS = 5000
KEEP_FIRST = "ON CONFLICT DO NOTHING"
REST_SECONDS = 0.1  # SQLite's waiting writers ask for the lock again at most this far apart.

_UPDATE_FROM_JSON = """
    UPDATE {table} AS stored SET {changes} FROM json_populate_recordset(NULL::{table}, %s) AS given
    WHERE {match} RETURNING {key}
"""

_threads = ThreadPoolExecutor(3, thread_name_prefix="sotto-database")
_unreachable = threading.Event()  # The last attempt to connect failed.
_probe: Future[None] | None = None
_clock_offset = timedelta()


class DatabaseDown(SottoError):
    def __init__(self) -> None:
        message = "Sotto's database is unavailable, and no reply is given without its trace."
        super().__init__(message, 503, code="database_unavailable", retry_after="1")


async def in_thread(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work` on a database thread, or raise DatabaseDown.

    If the connection breaks, `work` is called again, even if its COMMIT had taken effect. So it
    must be a read, or one transaction that is safe to repeat.
    """

    def attempt() -> T:
        if _unreachable.is_set():  # Each job in the queue would wait for the same timeout.
            raise DatabaseDown
        return call_with_reconnect(work, *args, **kwargs)

    if _unreachable.is_set():
        await _probe_database()
    return await asyncio.get_running_loop().run_in_executor(_threads, attempt)


async def retry_on_outage(attempt: Callable[[], Awaitable[T]]) -> T:
    """Await `attempt` again and again until the database is back."""
    while True:
        try:
            return await attempt()
        except DatabaseDown:
            await asyncio.sleep(RETRY_SECONDS)


async def _probe_database() -> None:
    """Wait briefly for one attempt to connect, which all callers share."""
    global _probe
    if _probe is None or _probe.done():
        _probe = _threads.submit(_connect)
    await asyncio.wait([asyncio.wrap_future(_probe)], timeout=PROBE_SECONDS)
    if _unreachable.is_set():
        raise DatabaseDown


def _connect() -> None:
    with suppress(DatabaseDown):
        call_with_reconnect(lambda: connection.cursor().execute("SELECT 1"))
        _unreachable.clear()


def has_pending_migrations() -> bool:
    executor = MigrationExecutor(connection)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def call_with_reconnect(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work`, and again on a new connection if the connection breaks.

    These threads outlive requests, so Django never replaces their connections.
    """
    was_reachable = not _unreachable.is_set()
    for _ in range(MAX_ATTEMPTS):
        is_connected = False
        try:
            connection.ensure_connection()
            is_connected = True
            return work(*args, **kwargs)
        except OUTAGE_ERRORS as error:
            reason = str(error).partition("\n")[0]
            disconnect()
            if not is_connected:
                _unreachable.set()
            if not is_connected or "locked" in reason:
                break
    if was_reachable:
        logger.error("The database is unavailable: %s", reason)
    raise DatabaseDown


def sync_clock() -> None:
    """Measure how far this machine's clock is from the database server's."""
    global _clock_offset
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            asked_at = timezone.now()
            (server_time,) = cursor.execute("SELECT clock_timestamp()").fetchone()
        # The server read its clock between the two local readings, so a difference within that
        # span, as after a slow query, says nothing.
        _clock_offset = server_time - min(max(server_time, asked_at), timezone.now())


def read_clock() -> datetime:
    """Return the database server's time. Leases go by it, since machines' own clocks may differ."""
    return timezone.now() + _clock_offset


def compute_lease_expiry() -> datetime:
    """Return when a lease that is taken or renewed now will expire."""
    return read_clock() + timedelta(seconds=settings.SOTTO_LEASE_SECONDS)


def disconnect() -> None:
    """Drop this thread's connection, which may be broken."""
    with suppress(Error):
        connection.close()


def insert_rows(model: type[models.Model], rows: Sequence[Json], on_conflict: str = "") -> None:
    """Insert rows, given as values by column with JSON as text. Other columns get their defaults.

    On the request path, `bulk_create` would cost more than the database does.
    """
    if not rows:
        return
    head, row_marks, columns = _prepare_insert(model)
    database = connections[DEFAULT_DB_ALIAS]
    size = MAX_PARAMETERS // len(columns)
    with database.cursor() as cursor:
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            values = []
            for row in batch:
                for name, default, adapt in columns:
                    if adapt and name in row:
                        values.append(adapt(row[name], database))
                    else:
                        values.append(row.get(name, default))
            cursor.execute(f"{head} {','.join([row_marks] * len(batch))} {on_conflict}", values)


@cache
def _prepare_insert(
    model: type[models.Model],
) -> tuple[str, str, list[tuple[str, Any, Callable[[Any, Any], Any] | None]]]:
    fields = [f for f in model._meta.concrete_fields if not isinstance(f, models.AutoField)]
    quote = connection.ops.quote_name
    names = ",".join(quote(str(field.column)) for field in fields)
    columns = [
        (
            str(field.column),
            field.get_db_prep_save(field.get_default(), connection),
            _find_adapter(field),
        )
        for field in fields
    ]
    marks = f"({','.join(['%s'] * len(fields))})"
    return f"INSERT INTO {quote(model._meta.db_table)} ({names}) VALUES", marks, columns


def update_rows(
    model: type[models.Model], rows: Sequence[Json], key: Sequence[str], condition: str
) -> set[tuple[Any, ...]]:
    """Update the rows that have the given values in the `key` columns, and return their keys.

    Rows are given as for `insert_rows`. `condition` is SQL about the stored row, named `stored`.
    """
    groups: dict[tuple[str, ...], list[Json]] = {}
    for row in rows:
        groups.setdefault(tuple(name for name in row if name not in key), []).append(row)
    database, table = connections[DEFAULT_DB_ALIAS], model._meta.db_table
    updated: set[tuple[Any, ...]] = set()
    for names, group in groups.items():
        with database.cursor() as cursor:
            if database.vendor == "postgresql" and len(group) > 1:  # It saves the round trips.
                statement = _UPDATE_FROM_JSON.format(
                    table=table,
                    changes=",".join(f"{name} = given.{name}" for name in names),
                    match=" AND ".join(
                        [*(f"stored.{name} = given.{name}" for name in key), condition]
                    ),
                    key=",".join(f"stored.{name}" for name in key),
                )
                cursor.execute(statement, [codec.dumps(group).decode()])
                updated.update(cursor.fetchall())
                continue
            changes = ",".join(f"{name} = %s" for name in names)
            match = " AND ".join([*(f"{name} = %s" for name in key), condition])
            adapters = {name: adapt for name, _, adapt in _prepare_insert(model)[2] if adapt}
            for row in group:
                values = [
                    adapters[name](row[name], database) if name in adapters else row[name]
                    for name in (*names, *key)
                ]
                cursor.execute(f"UPDATE {table} AS stored SET {changes} WHERE {match}", values)
                if cursor.rowcount:
                    updated.add(tuple(row[name] for name in key))
    return updated


def _find_adapter(field: Any) -> Callable[[Any, Any], Any] | None:
    """Return the converter for an id or a time, which the two databases store differently."""
    field = getattr(field, "target_field", field)
    if isinstance(field, models.UUIDField | models.DateField):
        return partial(field.get_db_prep_value, prepared=True)
    return None


def list_ids(ids: Collection[UUID]) -> RawSQL:
    """Return the ids for an `__in` lookup, which would otherwise check and convert each one."""
    values: list[object] = list(ids) or [None]
    if ids and not connection.features.has_native_uuid_field:
        values = [id.hex for id in ids]
    return RawSQL(",".join(["%s"] * len(values)), values)


def yield_to_writers() -> None:
    """Wait between two transactions of a long job, so that traces are written meanwhile."""
    time.sleep(REST_SECONDS)


def truncate_log(seconds: float = 0) -> bool:
    """Empty SQLite's write-ahead log, which holds the old contents of pages. Tell if it worked.

    A reader that began before the last commit prevents it, so this tries again for `seconds`.
    """
    if connection.vendor != "sqlite":
        return True
    deadline = time.monotonic() + seconds
    with connection.cursor() as cursor:
        (usual_timeout,) = cursor.execute("PRAGMA busy_timeout").fetchone()
        cursor.execute("PRAGMA busy_timeout = 100")  # Writers wait for as long as this does.
        try:
            cursor.execute("PRAGMA wal_checkpoint(PASSIVE)")  # most of the work, without a lock
            while cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    return False
                yield_to_writers()
        finally:
            cursor.execute(f"PRAGMA busy_timeout = {usual_timeout}")
    return True


def lock_until_commit(kind: int, number: int) -> None:
    """Make others who want the same lock wait for this transaction. On SQLite they do anyway."""
    database = connections[DEFAULT_DB_ALIAS]
    if database.vendor == "postgresql":
        with database.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s, %s)", [kind, number])
