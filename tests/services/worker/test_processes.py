"""Real processes, really killed."""

import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from benchmarks.crash_drill import Drill, Workload
from tests.support.environment import eventually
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
    drill = Drill(site, postgres, redis_server, work, lease=2)
    verdict = drill.run(runs=15, kills=2)
    assert verdict.faults == []
    assert verdict.resumed_runs and drill.proxy.lost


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
    verdict = work.check(second.client)
    assert (verdict.faults, verdict.resumed_runs > 0) == ([], True)
    assert second.client.get(f"/api/runs/{foreground}/").json()["status"] == "failed"
    eventually(lambda: not any((site.folder / "data/queue/messages").iterdir()))
    assert "Traceback" not in second.output

    worker = worker_of(second)
    second.popen.kill()  # The server alone, this time: its worker must not outlive it.
    eventually(lambda: has_gone(worker), 60)


def test_a_judged_and_revised_run_repeats_no_finished_call_when_killed(site, upstream, hold):
    held = Say("Never.", hold=hold)
    upstream.will(Say("Draft."), Say("Other draft."), held)  # The judge's call is interrupted.
    server = site.serve(UPSTREAM_BASE_URL=upstream.url, SOTTO_LEASE_SECONDS=2)
    sdk, thinking = server.client.sdk(), {"samples": 2, "select": "judge", "revisions": 1}
    asked = {"model": "scripted", "input": "Go.", "extra_body": {"thinking": thinking}}
    started = sdk.responses.create(background=True, **asked)
    eventually(lambda: len(upstream.seen) == 3, 60)
    upstream.will(Say("1"), Say("It is too short."), held)  # So is the rewriting.
    (first := worker_of(server)).kill()
    eventually(lambda: len(upstream.seen) == 6, 90)
    upstream.will(Say("A longer answer."))
    worker_of(server, other_than=first).kill()
    eventually(lambda: sdk.responses.retrieve(started.id).status == "completed", 90)

    reply, sent = sdk.responses.retrieve(started.id), upstream.bodies
    assert (reply.output_text, len(sent)) == ("A longer answer.", 7)
    assert (sent[2], sent[5]) == (sent[3], sent[6])
    assert "Other draft." in str(sent[3]) and "It is too short." in str(sent[6])
    assert reply.usage.output_tokens == 11  # the words of the five calls that finished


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
