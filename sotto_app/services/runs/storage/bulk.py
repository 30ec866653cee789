"""Inserting rows with one statement and no model instances.

On the request path the ORM's `bulk_create` would cost more than the database does.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection, connections, models

from sotto_app.core.messages import Json

MOST_PARAMETERS = 5000
KEEP_FIRST = "ON CONFLICT DO NOTHING"


def insert(model: type[models.Model], rows: Sequence[Json], on_conflict: str = "") -> None:
    """Rows are keyed by column; the others get their defaults. JSON is given as its text."""
    if not rows:
        return
    head, row_marks, columns = _shape(model)
    database = connections[DEFAULT_DB_ALIAS]
    size = MOST_PARAMETERS // len(columns)
    with database.cursor() as cursor:
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            values = [
                default if name not in row else adapt(row[name], database) if adapt else row[name]
                for row in batch
                for name, default, adapt in columns
            ]
            cursor.execute(f"{head} {','.join([row_marks] * len(batch))} {on_conflict}", values)


@cache
def _shape(
    model: type[models.Model],
) -> tuple[str, str, list[tuple[str, Any, Callable[[Any, Any], Any] | None]]]:
    fields = [f for f in model._meta.concrete_fields if not isinstance(f, models.AutoField)]
    quote = connection.ops.quote_name
    names = ",".join(quote(str(field.column)) for field in fields)
    columns = [
        (
            str(field.column),
            field.get_db_prep_save(field.get_default(), connection),
            _adapter(field),
        )
        for field in fields
    ]
    marks = f"({','.join(['%s'] * len(fields))})"
    return f"INSERT INTO {quote(model._meta.db_table)} ({names}) VALUES", marks, columns


def _adapter(field: Any) -> Callable[[Any, Any], Any] | None:
    """Only ids and times are written differently on the two databases."""
    field = getattr(field, "target_field", field)
    if isinstance(field, models.UUIDField | models.DateField):
        return partial(field.get_db_prep_value, prepared=True)
    return None
