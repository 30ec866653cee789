"""Counters that every process on every machine adds to.

Adding touches only memory. A thread moves the sums to the database a second later.
"""

import atexit
import json
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

from django.db import connection, transaction

from sotto_app.models import Total
from sotto_app.services.runs.storage.bulk import insert

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 1
_ADD = "ON CONFLICT (name, labels) DO UPDATE SET value = sotto_app_total.value + excluded.value"

Series: TypeAlias = tuple[str, ...]  # a counter's name, then its labels' values

_pending: defaultdict[Series, float] = defaultdict(float)
_adding, _flushing = threading.Lock(), threading.Lock()


def add(amounts: Iterable[tuple[Series, float]]) -> None:
    with _adding:
        _start_flushing()
        for series, amount in amounts:
            _pending[series] += amount


def read() -> dict[Series, float]:
    flush()
    return {(row.name, *json.loads(row.labels)): row.value for row in Total.objects.all()}


def flush() -> None:
    """Sums that cannot be stored are kept for the next time."""
    with _flushing:
        with _adding:
            taken = sorted(_pending.items())  # One order everywhere, against deadlocks.
            _pending.clear()
        rows = [{"name": key[0], "labels": json.dumps(key[1:]), "value": n} for key, n in taken]
        try:
            if rows:
                with transaction.atomic():
                    insert(Total, rows, _ADD)
        except Exception as error:
            add(taken)
            logger.debug("The metrics could not be stored", exc_info=error)


@cache
def _start_flushing() -> None:
    threading.Thread(target=_keep_flushing, name="sotto-totals", daemon=True).start()
    atexit.register(flush)


def _keep_flushing() -> None:
    while True:
        time.sleep(FLUSH_SECONDS)
        flush()
        connection.close()
