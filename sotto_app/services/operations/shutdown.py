"""Knowing that this web process has been asked to stop.

uvicorn tells the application only once every request has ended, and a stream that follows a
background run might not end for hours.
"""

import signal
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

has_begun = threading.Event()


def watch_signals() -> None:
    """Call this once the server has set its own handlers, which it does on the main thread only."""
    if threading.current_thread() is threading.main_thread():
        for stop in (signal.SIGTERM, signal.SIGINT):
            if callable(servers := signal.getsignal(stop)):
                signal.signal(stop, partial(_note, servers))


def _note(servers: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    servers(number, frame)
    has_begun.set()
