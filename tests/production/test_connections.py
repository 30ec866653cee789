"""Sotto's connections to Redis over TLS, and to PostgreSQL through a pooler."""

import shutil
import subprocess
import sys
import threading

import pytest
from django.db import connection

from sotto_app.models import Run
from sotto_app.services.operations.first_start import one_start_at_a_time
from tests.support.environment import ROOT, eventually, free_port, missing
from tests.support.servers import Process

CONNECT = "from sotto_site.celery import app; app.connection().channel()"


def test_the_broker_checks_the_certificate(site, tmp_path):
    program, port = shutil.which("redis-server") or missing("Redis"), free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    address = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *address], cwd=tmp_path, check=True, capture_output=True)
    tls = f"--tls-port {port} --tls-cert-file cert.pem --tls-key-file key.pem --tls-auth-clients no"
    command = [program, "--port", "0", "--bind", "127.0.0.1", "--save", "", *tls.split()]
    site.processes.append(redis := Process(command, tmp_path / "redis.log", cwd=tmp_path))
    eventually(lambda: "Ready to accept" in redis.output)
    site.command, url = [sys.executable, "-c", CONNECT], f"rediss://127.0.0.1:{port}/0"

    assert "CERTIFICATE_VERIFY_FAILED" in site.run(REDIS_URL=url, PYTHONPATH=ROOT).stderr
    trusted = site.run(REDIS_URL=f"{url}?ssl_ca_certs=cert.pem", PYTHONPATH=ROOT)
    assert trusted.returncode == 0, trusted.stderr


def test_a_transaction_holds_the_start_lock_since_a_pooler_keeps_sessions(transactional_db):
    if connection.vendor != "postgresql":
        pytest.skip("SQLite's start lock is a file.")
    holders = """
        SELECT state FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE locktype = 'advisory' AND datname = current_database()
    """
    with one_start_at_a_time(), connection.cursor() as cursor:
        assert ("idle in transaction",) in cursor.execute(holders).fetchall()


def test_threads_that_end_without_closing_do_not_use_up_the_pool(transactional_db):
    counts = []
    for _ in range(12):
        thread = threading.Thread(target=lambda: counts.append(Run.objects.count()))
        thread.start()
        thread.join()
    assert counts == [0] * 12
