import os
import signal
import socket
import sys
from argparse import ArgumentParser
from contextlib import nullcontext
from typing import Any

import uvicorn
from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command

from sotto_app.services.operations.first_start import (
    ADMIN,
    Credentials,
    ensure_access,
    one_start_at_a_time,
    refuse_weak_secrets,
)
from sotto_app.services.skills.importing import import_skills_dir
from sotto_app.services.tools.registration import register_declared
from sotto_app.services.workers.supervisor import supervised_worker

BACKLOG = 4096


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
        settings.ALLOWED_HOSTS.append(_in_url(host))
        with one_start_at_a_time():
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            import_skills_dir()
            register_declared()
            self.stdout.write(_welcome(host, port, ensure_access()))
        self.stdout.flush()
        # uvicorn raises the signal again at its end, which must not skip stopping the worker.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with nullcontext() if options["no_worker"] else supervised_worker():
            self._listen(host, port, workers)

    def _listen(self, host: str, port: int, workers: int) -> None:
        uvicorn.run(
            "sotto_site.asgi:application",
            host=host,
            port=port,
            workers=workers,
            backlog=BACKLOG,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            forwarded_allow_ips=settings.SOTTO_TRUSTED_PROXIES,
            timeout_keep_alive=75,  # longer than a reverse proxy keeps an idle connection
        )


def _check_port(host: str, port: int) -> None:
    """Fail before the first start's credentials are made, or they would be shown to no purpose."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise CommandError(f"Cannot listen on {host}:{port}: {error}. Try --port.") from None


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _welcome(host: str, port: int, made: Credentials) -> str:
    url = f"http://{_in_url('127.0.0.1' if host in ('0.0.0.0', '::') else host)}:{port}"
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
