"""Real processes, really killed."""

import re
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from benchmarks.crash_drill import Drill, Workload
from tests.support.environment import ROOT, clean_environment, eventually
from tests.support.upstream import Say


@pytest.fixture
def work(upstream, tool):
    return Workload(upstream, tool, tool_seconds=0.15)


def worker_of(server, other_than=None):
    def find():
        children = psutil.Process(server.pid).children()
        return next((child for child in children if child != other_than), None)

    return eventually(find, 60)


def has_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_runs_survive_killed_and_frozen_workers_and_restarts(site, postgres, redis_server, work):
    verdict = Drill(site, postgres, redis_server, work, lease=2).run(runs=15, kills=2)
    assert verdict.faults == []
    assert verdict.resumed_runs


def test_runs_survive_the_whole_default_server_being_killed(site, work, upstream, tool, hold):
    site.variables |= {"UPSTREAM_BASE_URL": upstream.url, "SOTTO_LEASE_SECONDS": 2}
    first, script = site.serve(), upstream.script
    upstream.script = lambda body: script(body) if "tools" in body else Say("Never.", hold=hold)
    work.register(first.client)
    with ThreadPoolExecutor() as pool:
        pool.submit(first.client.chat)
        foreground = eventually(lambda: first.client.get("/api/runs/").json()["results"])[0]["id"]
        work.queue(first.client.sdk(), 5)
        eventually(lambda: tool.open, 60)
        first.kill()

    second = site.serve()
    verdict = work.judge(second.client)
    assert (verdict.faults, verdict.resumed_runs > 0) == ([], True)
    assert second.client.get(f"/api/runs/{foreground}/").json()["status"] == "failed"
    eventually(lambda: not any((site.folder / "data/queue/messages").iterdir()))
    assert "Traceback" not in second.output

    worker = worker_of(second)
    second.popen.kill()  # The server alone, this time: its worker must not outlive it.
    eventually(lambda: has_gone(worker), 60)


def test_a_server_replaces_a_dead_worker_and_stops_without_losing_its_runs(site, upstream, hold):
    upstream.will(Say("Never.", hold=hold))
    server = site.serve(UPSTREAM_BASE_URL=upstream.url)
    (dead := worker_of(server)).kill()
    sdk, worker = server.client.sdk(), worker_of(server, other_than=dead)
    stream = sdk.responses.create(model="scripted", input="Go.", background=True, stream=True)
    eventually(lambda: upstream.open, 60)
    server.popen.terminate()
    events = stream.response.read().decode()
    *_, before, of_the_error = re.findall(r'"sequence_number":(\d+)', events)
    assert "server_stopping" in events and of_the_error == before
    assert (server.popen.wait(60), has_gone(worker)) == (0, True)
    with closing(sqlite3.connect(site.folder / "data/sotto.sqlite3")) as database:
        assert database.execute("SELECT status FROM sotto_app_run").fetchall() == [("queued",)]


def test_a_web_process_loads_neither_celery_nor_cryptography_until_it_needs_them(tmp_path):
    program = (
        "import sys, sotto_site.asgi, sotto_site.urls, sotto_app.api.openai.urls;"
        "import sotto_app.management.commands.serve;"
        "sys.exit(bool({'celery', 'kombu', 'cryptography'} & sys.modules.keys()))"
    )
    variables = clean_environment(SOTTO_DATA_DIR=tmp_path)
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=variables).returncode == 0
