"""Deleting the messages and set-ups that no run reaches any more."""

from collections.abc import Iterable

from django.db import connection

from sotto_app.models import Setup

_LOCK = 0x536F74746F01
_DELETE_LEAVES = """
    DELETE FROM sotto_app_message AS gone WHERE id IN ({})
    AND NOT EXISTS (SELECT 1 FROM sotto_app_run WHERE last_message_id = gone.id)
    AND NOT EXISTS (SELECT 1 FROM sotto_app_message child WHERE child.parent_id = gone.id)
    RETURNING parent_id
"""


def hold_shared_rows() -> None:
    """Until this transaction ends, a message or set-up that it finds stored stays stored."""
    _on_postgres(f"SELECT pg_advisory_xact_lock_shared({_LOCK})")


def claim_shared_rows() -> None:
    """Until this transaction ends, no run is stored. New runs queue behind it, so it gives up
    rather than wait long."""
    _on_postgres("SET LOCAL lock_timeout = '3s'")
    _on_postgres(f"SELECT pg_advisory_xact_lock({_LOCK})")


def _on_postgres(statement: str) -> None:
    """SQLite has one writer at a time anyway."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(statement)


def delete_unreached(last_messages: Iterable[str | None], setups: Iterable[str | None]) -> None:
    """Give it what deleted runs pointed at. Each chain is walked back as far as it is unused."""
    Setup.objects.filter(id__in=set(setups), runs=None).only("id").delete()
    ids = set(last_messages) - {None}
    with connection.cursor() as cursor:
        while ids:
            cursor.execute(_DELETE_LEAVES.format(",".join(["%s"] * len(ids))), list(ids))
            ids = {parent for (parent,) in cursor.fetchall() if parent}
