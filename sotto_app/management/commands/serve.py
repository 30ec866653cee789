import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import uvicorn
from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command

import sotto_site
from sotto_app.services.operations.first_start import (
    ADMIN,
    Credentials,
    ensure_access,
    one_start_at_a_time,
    refuse_weak_secrets,
)
from sotto_app.services.platform import process
from sotto_app.services.skills.transfer import import_skills_dir
from sotto_app.services.tools.registration import register_declared

logger = logging.getLogger(__name__)

BACKLOG = 4096
WORKER_STOP_SECONDS = 15
WORKER_RESTART_SECONDS = 1


class Command(BaseCommand):
    help = "Set up the database and serve the gateway, the admin and the management API."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", default=settings.SOTTO_HOST)
        parser.add_argument("--port", type=int, default=8088)
        parser.add_argument("--workers", type=int, default=1, help="how many web processes")
        parser.add_argument("--no-worker", action="store_true", help="start no background worker")

    def handle(self, *args: Any, host: str, port: int, workers: int, **options: Any) -> None:
        if workers < 1:
            raise CommandError("--workers must be 1 or more.")
        refuse_weak_secrets(host)
        _check_port(host, port)
        settings.SOTTO_HOST = os.environ["SOTTO_HOST"] = host
        settings.ALLOWED_HOSTS.append(_format_host(host))
        with one_start_at_a_time():
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            import_skills_dir()
            register_declared()
            self.stdout.write(_format_welcome(host, port, ensure_access()))
        self.stdout.flush()
        # uvicorn raises the signal again at its end, which must not skip stopping the worker.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with nullcontext() if options["no_worker"] else _supervise_worker():
            self._listen(host, port, workers)

    def _listen(self, host: str, port: int, workers: int) -> None:
        uvicorn.run(
            "sotto_site.asgi:application",
            host=host,
            port=port,
            workers=workers,
            backlog=BACKLOG,
            http="sotto_site.http_protocol:LimitedHttpProtocol",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            forwarded_allow_ips=settings.SOTTO_TRUSTED_PROXIES,
            timeout_keep_alive=75,  # longer than a reverse proxy keeps an idle connection
        )


@contextmanager
def _supervise_worker() -> Iterator[None]:
    """Keep a worker alive until the server is asked to stop, and never longer."""
    thread = threading.Thread(target=_keep_worker_alive, name="sotto-supervisor")
    thread.start()
    try:
        yield
    finally:
        process.is_stopping.set()
        thread.join()


def _keep_worker_alive() -> None:
    while not process.is_stopping.is_set():
        worker = _start_worker()
        while worker.poll() is None and not process.is_stopping.wait(0.2):
            pass
        try:
            worker.communicate(timeout=WORKER_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()
        if not process.is_stopping.wait(WORKER_RESTART_SECONDS):
            logger.warning("The worker ended with code %s, and is restarted.", worker.returncode)


def _start_worker() -> "subprocess.Popen[bytes]":
    """Start a worker that stops when its stdin closes, which happens however this process ends."""
    # It runs the same code as this process, whatever is installed or in the working directory.
    root = str(Path(sotto_site.__file__).parents[1])
    program = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL);"  # Ctrl-C as it starts
        f"sys.path[0] = {root!r}; from sotto_site.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "worker", "--until-stdin-closes"]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


def _check_port(host: str, port: int) -> None:
    """Fail before the first start's credentials are made, or they would be shown to no purpose."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise CommandError(f"Cannot listen on {host}:{port}: {error}. Try --port.") from None


def _format_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _format_welcome(host: str, port: int, made: Credentials) -> str:
    url = f"http://{_format_host('127.0.0.1' if host in ('0.0.0.0', '::') else host)}:{port}"
    lines = [f"Sotto is at {url}/v1", "", f"  Admin     {url}/admin/"]
    if made.password:
        lines += [f"  User      {ADMIN}", f"  Password  {made.password}"]
    if made.api_key:
        lines.append(f"  API key   {made.api_key}")
    if made.password or made.api_key:
        lines += ["", "These are shown only this once."]
    if not made.api_key and not settings.SOTTO_API_KEY:
        lines += [
            "",
            "Export your key as SOTTO_API_KEY, or make one with `sotto keys create NAME`.",
        ]
    model = "MODEL" if settings.UPSTREAM_BASE_URL else "demo"
    body = f'{{"model": "{model}", "messages": [{{"role": "user", "content": "Hello"}}]}}'
    authorization = f"Authorization: Bearer {made.api_key or '$SOTTO_API_KEY'}"
    headers = f'-H "{authorization}" -H "Content-Type: application/json"'
    return "\n".join([*lines, "", f"  curl {url}/v1/chat/completions {headers} -d '{body}'", ""])
