"""Real PostgreSQL and Redis servers on loopback, which a test may stop and start again."""

import math
import os
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import redis

from tests.support.environment import eventually, free_port, missing
from tests.support.servers import Process


class Postgres:
    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        program = debian[-1] if debian else shutil.which("pg_ctl") or missing("PostgreSQL")
        self.bin = Path(program).parent
        self.port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="sotto-postgres-"))
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-D", "data", "-U", "sotto", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()

    def _run(self, program, *arguments, check=True):
        command = [self.bin / program, *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=check, capture_output=True)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop", check=False)

    @contextmanager
    def frozen(self):
        """Suspend the server, so that its connections stay open but get no answers."""
        first = psutil.Process(int((self._folder / "data/postmaster.pid").read_text().split()[0]))
        first.suspend()
        processes = [first, *first.children()]
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def new_database(self):
        """Create an empty database, and return its URL."""
        server, name = f"postgresql://sotto@127.0.0.1:{self.port}", f"sotto_{uuid.uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def set_read_only(self, value):
        """Refuse or allow writes, as a managed server does when its disk is full."""
        url = f"postgresql://sotto@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            connection.execute("SELECT pg_reload_conf()")

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)


class LossyProxy:
    """A proxy to PostgreSQL that can cut a connection between a COMMIT and its reply."""

    COMMITTED = b"C\0\0\0\x0bCOMMIT\0"
    PAUSE_SECONDS = 0.3  # between two losses

    def __init__(self, postgres):
        self.lost = 0
        self.ports = {}  # the port that PostgreSQL sees, by the client's own
        self._target, self._next_loss = postgres.port, math.inf
        self._listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def redirect(self, url):
        return url.replace(f":{self._target}/", f":{self._listener.getsockname()[1]}/")

    @contextmanager
    def losing_acknowledgements(self):
        self._next_loss = 0
        try:
            yield
        finally:
            self._next_loss = math.inf

    def close(self):
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, (_, port) = self._listener.accept()
                threading.Thread(target=self._relay, args=[client, port], daemon=True).start()

    def _relay(self, client, port):
        with (
            client,
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self._target)) as server,
        ):
            self.ports[port] = server.getsockname()[1]
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    data = source.recv(2**16)
                    if not data or (source is server and self._loses(data)):
                        return
                    (client if source is server else server).sendall(data)

    def _loses(self, reply):
        if time.monotonic() < self._next_loss or self.COMMITTED not in reply:
            return False
        self._next_loss = max(self._next_loss, time.monotonic() + self.PAUSE_SECONDS)
        self.lost += 1
        return True


class Redis:
    """A Redis server that keeps nothing on disk, so it restarts empty."""

    def __init__(self, folder):
        self._program = shutil.which("redis-server") or missing("Redis")
        self._folder, self.port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        command = [self._program, "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        self._process = Process(command, self._folder / "redis.log", cwd=self._folder)
        eventually(self._is_answering)

    def _is_answering(self):
        try:
            return redis.Redis.from_url(self.url).ping()
        except redis.ConnectionError:
            return False

    def stop(self):
        self._process.kill()
