"""Noticing that the database was restored from a backup, so that no unsafe tool runs twice.

A restored run does not know what it did after the backup. To notice a restore, the database stores
a digest of facts that no backup carries along. Each start compares the digest with those facts.
"""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from django.db import DatabaseError, connection, transaction

from sotto_app.core.steps import NoticeStep
from sotto_app.models import Revision, Run
from sotto_app.services.runs import background
from sotto_app.services.traces.serialization import digest

logger = logging.getLogger(__name__)

TOPIC = "identity"
RESTORED = (
    "The database was restored, so this run may have gone further than its trace shows. "
    "Each call to a tool that is not safe to repeat now waits for approval."
)

# `pg_restore` makes new tables. A point-in-time recovery or a failover starts a new timeline.
_POSTGRES_FACTS = (
    "SELECT 'sotto_app_run'::regclass::oid",
    "SELECT system_identifier FROM pg_control_system()",
    "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)",
)


def check_for_restore(**_: Any) -> None:
    """Hold the unfinished runs if the database was restored, then store its present identity.

    This receives `post_migrate`, which `sotto serve` sends at each start. Workers call it too.
    """
    if not _has_tables():
        return
    with transaction.atomic():
        if _was_restored():
            hold_unfinished_runs()
        if connection.vendor == "sqlite":
            _renew_sqlite_identity()
        Revision.objects.update_or_create(topic=TOPIC, defaults={"token": _compute_identity()})


def prepare_migration(plan: Any = None, **_: Any) -> None:
    """Receive `pre_migrate`: keep a change of the schema from looking like a restore."""
    if plan and _has_tables():
        _forget_identity()


@contextmanager
def changing_identity() -> Iterator[None]:
    """Keep what the block does to the database, such as `VACUUM`, from looking like a restore."""
    _forget_identity()
    try:
        yield
    finally:
        check_for_restore()


@transaction.atomic
def _forget_identity() -> None:
    if not _was_restored():
        Revision.objects.filter(topic=TOPIC).delete()


@transaction.atomic
def hold_unfinished_runs() -> int:
    """Make the unfinished background runs ask before any unsafe tool call, and count them."""
    runs = Run.objects.filter(status__in=Run.UNFINISHED, background=True).order_by("id")
    held = list(runs.select_for_update().only("id", "status", "crashes"))
    for run in held:
        background.append_steps(run, [NoticeStep(kind="restored", text=RESTORED)])
        if run.status != Run.Status.AWAITING_APPROVAL:
            background.requeue(run)
    if held:
        message = "The database was restored. Unfinished runs (%d) will ask before unsafe tools."
        logger.warning(message, len(held))
    return len(held)


def _has_tables() -> bool:
    return Revision._meta.db_table in connection.introspection.table_names()


def _was_restored() -> bool:
    stored = Revision.objects.select_for_update().filter(topic=TOPIC).first()
    return stored is not None and stored.token != _compute_identity()


def _compute_identity() -> str:
    facts: list[object] = []
    if connection.vendor == "sqlite":
        # `.restore` changes the schema version, and a copy of the folder changes the inode.
        facts.append(_query("PRAGMA schema_version"))
        with suppress(FileNotFoundError):
            facts += [_get_marker().read_text(), _get_marker().stat().st_ino]
    else:
        for statement in _POSTGRES_FACTS:
            with suppress(DatabaseError), transaction.atomic():  # A managed server may refuse it.
                facts.append(_query(statement))
    return digest(repr(facts).encode())


def _renew_sqlite_identity() -> None:
    # A plain copy of the database from before this start will not match the new marker.
    draft = Path(f"{_get_marker()}.new")
    with suppress(OSError):  # On a full disk, the old marker stays.
        draft.touch(0o600)
        draft.write_text(secrets.token_hex(16))
        draft.replace(_get_marker())
    if _query("PRAGMA schema_version") == (1,):  # Every `.backup` has this version.
        _query("CREATE TABLE sotto_new_version (unused)")
        _query("DROP TABLE sotto_new_version")


def _get_marker() -> Path:
    return Path(f"{connection.settings_dict['NAME']}-identity")


def _query(statement: str) -> object:
    with connection.cursor() as cursor:
        return cursor.execute(statement).fetchone()
