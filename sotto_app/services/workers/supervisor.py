"""The worker that `sotto serve` starts: kept alive while the server is, and never longer."""

import logging
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sotto_site
from sotto_app.services.operations import shutdown

logger = logging.getLogger(__name__)

STOP_SECONDS = 15
RESTART_SECONDS = 1


@contextmanager
def supervised_worker() -> Iterator[None]:
    stopping = shutdown.has_begun  # so that it hands its runs back while requests finish
    thread = threading.Thread(target=_supervise, args=[stopping], name="sotto-supervisor")
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _supervise(stopping: threading.Event) -> None:
    while not stopping.is_set():
        worker = _start()
        while worker.poll() is None and not stopping.wait(0.2):
            pass
        _stop(worker)
        if not stopping.wait(RESTART_SECONDS):
            logger.warning("The worker ended with code %s, and is restarted.", worker.returncode)


def _start() -> "subprocess.Popen[bytes]":
    """However this process ends, the system closes the pipe, and the worker sees that."""
    # The same code as this process has, whatever is installed or in the working directory.
    root = str(Path(sotto_site.__file__).parents[1])
    program = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL);"  # Ctrl-C as it starts
        f"sys.path[0] = {root!r}; from sotto_site.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "worker", "--until-stdin-closes"]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


def _stop(worker: "subprocess.Popen[bytes]") -> None:
    try:
        worker.communicate(timeout=STOP_SECONDS)
    except subprocess.TimeoutExpired:
        worker.kill()
        worker.wait()
