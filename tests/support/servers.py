"""Sotto, served inside the tests' process or started as its users start it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import httpx2
import uvicorn

from tests.support.client import Client
from tests.support.environment import ROOT, clean_environment, eventually, free_port

KEY = "sk-test-0123456789abcdefghijklmnopqrstuvwxyz"
PASSWORD = "a-test-password-7419"


class ServerThread:
    """The real ASGI application on uvicorn, over the tests' own database and settings."""

    def __init__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        config = uvicorn.Config(
            "sotto_site.asgi:application",
            port=port,
            log_config=None,
            ws="none",
            http="sotto_site.http_protocol:LimitedHttpProtocol",
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()
        eventually(lambda: self._server.started, 60)

    def stop(self):
        self._server.should_exit = True
        self._thread.join(10)


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, command, log, **options):
        self._log = log
        with log.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.popen = subprocess.Popen(command, start_new_session=True, **streams, **options)
        self.pid = self.popen.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, url, seconds=90):
        def answers():
            assert self.popen.poll() is None, self.output
            try:
                return httpx2.get(url, verify=False, trust_env=False).is_success
            except httpx2.TransportError:
                return False

        eventually(answers, seconds)

    def kill(self):
        """Send SIGKILL to the process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


class Site:
    """An installation: a folder and an environment, in which `sotto` commands run."""

    def __init__(self, folder):
        self.folder = folder
        self.command = [sys.executable, str(ROOT / "manage.py")]
        self.variables = {"SOTTO_API_KEY": KEY, "SOTTO_ADMIN_PASSWORD": PASSWORD}
        self.processes = []

    def build_options(self, variables):
        given = {"SOTTO_DATA_DIR": self.folder / "data", **self.variables, **variables}
        return {"cwd": self.folder, "env": clean_environment(**given)}

    def run(self, *arguments, **variables):
        command = [*self.command, *map(str, arguments)]
        options = self.build_options(variables)
        return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)

    def start(self, *arguments, **variables):
        return self._start([*self.command, *map(str, arguments)], variables)

    def celery(self, *arguments):
        """Start the stock `celery -A sotto_site` command."""
        command = [sys.executable, "-m", "celery", "-A", "sotto_site", *arguments]
        return self._start(command, {"PYTHONPATH": ROOT})

    def _start(self, command, variables):
        log = self.folder / f"process-{len(self.processes)}.log"
        self.processes.append(Process(command, log, **self.build_options(variables)))
        return self.processes[-1]

    def serve(self, *arguments, **variables):
        """Start `sotto serve`, and return it with its `url` and an administrator's `client`."""
        port = free_port()
        server = self.start("serve", "--port", port, *arguments, **variables)
        server.url = f"http://127.0.0.1:{port}"
        server.wait_for(f"{server.url}/health")
        server.client = Client(server.url, KEY)
        return server

    def close(self):
        for process in self.processes:
            process.kill()
