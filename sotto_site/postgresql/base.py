"""Django's pooled backend, made to tell a busy server from one that is gone.

A wait for the pool or for a query's result cannot know which it is, and no fixed timeout suits both
a request and a migration. So whoever has waited a while opens a new connection, and waits on only
if that works.
"""

import threading
import weakref
from contextlib import suppress
from time import monotonic
from typing import Any

import psycopg
from django.db import connection
from django.db.backends.postgresql import base
from psycopg.abc import RV, PQGen
from psycopg.errors import ConnectionTimeout
from psycopg_pool import PoolTimeout

SILENCE_SECONDS = 2
VERDICT_SECONDS = 0.5
POOL_WAITS = 10  # of a second each


class _Probe:
    """One attempt to connect answers all the threads that ask at about the same time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fault: psycopg.Error | None = None
        self._valid_until = float("-inf")

    def get_known_fault(self) -> psycopg.Error | None:
        return self._fault if monotonic() < self._valid_until else None

    def find_fault(self) -> psycopg.Error | None:
        with self._lock:
            if monotonic() >= self._valid_until:
                try:
                    psycopg.connect(**connection.get_connection_params()).close()
                    self._fault = None
                except psycopg.OperationalError as error:
                    self._fault = error
                self._valid_until = monotonic() + VERDICT_SECONDS
            return self._fault


_probe = _Probe()


class WatchedConnection(psycopg.Connection[Any]):
    """A frozen server's kernel keeps acknowledging packets, so TCP's own timeouts never fire."""

    def wait(self, gen: PQGen[RV], *args: Any, **kwargs: Any) -> RV:
        try:
            return super().wait(_watch_exchange(gen), *args, **kwargs)
        except ConnectionTimeout:
            self.pgconn.finish()
            raise


def _watch_exchange(exchange: PQGen[RV]) -> PQGen[RV]:
    """Pass an exchange through until the server goes silent.

    psycopg resumes an exchange when its socket is ready, and with 0 ten times a second.
    """
    heard_at = monotonic()
    try:
        awaited = next(exchange)
        while True:
            if ready := (yield awaited):
                heard_at = monotonic()
            elif monotonic() - heard_at > SILENCE_SECONDS:
                if isinstance(
                    _probe.find_fault(), ConnectionTimeout
                ):  # A refusal is an answer too.
                    raise ConnectionTimeout("the server has stopped answering")
                heard_at = monotonic()
            awaited = exchange.send(ready)
    except StopIteration as end:
        return end.value


class _ThreadMarker:
    """Lives exactly as long as the thread that has it in `_thread`."""


_thread = threading.local()


class DatabaseWrapper(base.DatabaseWrapper):
    def __init__(self, settings_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # The pool doubles its wait between attempts to reconnect, so it is made to start afresh.
        pool = {"min_size": 1, "max_size": 9, "timeout": 1, "reconnect_timeout": 2}
        defaults = {"connect_timeout": 3, "keepalives_idle": 10, "tcp_user_timeout": 20_000}
        pooling = {"pool": {**pool, "connection_class": WatchedConnection}}
        settings_dict["OPTIONS"] = defaults | settings_dict["OPTIONS"] | pooling
        settings_dict["CONN_HEALTH_CHECKS"] = True
        super().__init__(settings_dict, *args, **kwargs)
        # The pool would never get back the connection of a thread that ends without closing it.
        marker = vars(_thread).setdefault("marker", _ThreadMarker())
        weakref.finalize(marker, self._release).atexit = False

    def _release(self) -> None:
        self.inc_thread_sharing()
        self.close()

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        fault = _probe.get_known_fault()
        for _ in range(POOL_WAITS):
            if fault:
                raise psycopg.OperationalError(str(fault))
            with suppress(PoolTimeout):
                return super().get_new_connection(conn_params)
            fault = _probe.find_fault()
        raise PoolTimeout("every connection of this process stayed in use")
