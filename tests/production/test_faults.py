"""Each fault of docs/operations.md, against real processes."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import httpx2
import psutil
import pytest

from tests.support.client import Client, user
from tests.support.databases import Redis
from tests.support.environment import eventually, free_port
from tests.support.servers import KEY, Site
from tests.support.tools import add_tool
from tests.support.traffic import Traffic, echo
from tests.support.upstream import Say, Upstream

STREAM = {"model": "scripted", "messages": [user("Hello")], "stream": True}


def start(site, upstream):
    upstream.script = echo
    server = site.serve(UPSTREAM_BASE_URL=upstream.url, SOTTO_LEASE_SECONDS=3)
    add_tool(server.client, upstream, retry_safe=True)
    return server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres):
    """A server with its worker, on PostgreSQL and Redis. It is never restarted.

    It has a `twin`, which starts at the same time on the same empty database.
    """
    site, upstream = Site(tmp_path_factory.mktemp("cluster")), Upstream()
    redis = Redis(site.folder)
    try:
        site.variables |= {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis.url}
        site.variables |= {"UPSTREAM_BASE_URL": upstream.url, "SOTTO_LEASE_SECONDS": 3}
        twin = site.start("serve", "--port", port := free_port(), "--no-worker")
        server = start(site, upstream)
        twin.url = f"http://127.0.0.1:{port}"
        twin.wait_for(f"{twin.url}/ready")
        server.twin, server.upstream, server.redis = twin, upstream, redis
        yield server
    finally:
        site.close()
        redis.stop()
        upstream.stop()


def readiness(server):
    return server.client.get("/ready").status_code


def refuses_without_a_model_call(server, upstream):
    eventually(lambda: readiness(server) == 503, 30)
    refused = server.client.chat("Is anyone there?")
    assert (refused.status, refused.error["code"]) == (503, "database_unavailable")
    assert "Is anyone there?" not in str(upstream.bodies)


def test_the_run_of_a_web_process_that_is_killed_mid_stream_fails(cluster, monkeypatch):
    endless = Say("A long answer, never finished.", hold=threading.Event())
    monkeypatch.setattr(cluster.upstream, "script", lambda body: endless)
    doomed = Client(cluster.twin.url, KEY)
    with doomed.stream("POST", "/v1/chat/completions", json=STREAM) as response:
        trace = f"/api/runs/{response.headers['X-Sotto-Run-Id']}/"
        eventually(lambda: cluster.client.get(trace).is_success)
        cluster.twin.kill()
        with pytest.raises(httpx2.TransportError):
            response.read()
    eventually(lambda: cluster.client.get(trace).json()["status"] == "failed")


def test_the_database_stops_and_returns_under_load(cluster, postgres):
    with Traffic([cluster.url]) as traffic:
        traffic.flows()
        postgres.stop()
        try:
            refuses_without_a_model_call(cluster, cluster.upstream)
            assert cluster.client.get("/api/runs/").status_code == 503
        finally:
            postgres.start()
        traffic.flows()
    assert traffic.discrepancies(cluster.client) == []


def test_a_database_that_freezes_is_an_outage(cluster, postgres):
    with Traffic([cluster.url]) as traffic:
        with postgres.frozen():
            assert cluster.client.chat().status == 503
            refuses_without_a_model_call(cluster, cluster.upstream)
        traffic.flows()
    assert traffic.discrepancies(cluster.client) == []


def test_a_database_that_turns_read_only_is_an_outage(cluster, postgres):
    with Traffic([cluster.url]) as traffic:
        postgres.set_read_only(True)
        try:
            refuses_without_a_model_call(cluster, cluster.upstream)
        finally:
            postgres.set_read_only(False)
        traffic.flows()
    assert traffic.discrepancies(cluster.client) == []


def test_redis_stops_and_returns_under_load(cluster):
    with Traffic([cluster.url]) as traffic:
        cluster.redis.stop()
        traffic.flows()
        assert readiness(cluster) == 200 and cluster.client.get("/ready").json()["degraded"]
        cluster.redis.start()
        eventually(lambda: not cluster.client.get("/ready").json()["degraded"])
        traffic.flows()
    assert {record.status for record in traffic.records} == {200}
    assert traffic.discrepancies(cluster.client) == []


def test_the_disk_fills_and_is_cleared_and_then_sigterm_lets_a_request_finish(site, upstream):
    server = start(site, upstream)
    processes = [web := psutil.Process(server.pid), *web.children()]
    with Traffic([server.url]) as traffic:
        traffic.flows()
        for process in processes:  # Every write to a file now fails.
            process.rlimit(psutil.RLIMIT_FSIZE, (0, psutil.RLIM_INFINITY))
        refuses_without_a_model_call(server, upstream)
        for process in processes:
            process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
        traffic.flows()
    assert traffic.discrepancies(server.client) == []

    upstream.will(Say("The whole answer.", hold=(hold := threading.Event())))
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.client.chat, stream=each) for each in (True, False)]
        eventually(lambda: upstream.open == 2)
        server.popen.send_signal(signal.SIGTERM)
        eventually(lambda: all(each.status != "LISTEN" for each in web.net_connections()))
        hold.set()
    assert [each.result().content for each in answers] == ["The whole answer."] * 2
    assert server.popen.wait(30) == 0


def zip_of_zeros(megabytes):
    with ZipFile(packed := BytesIO(), "w", ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("large/SKILL.md", "---\nname: large\ndescription: Large.\n---\nHello")
        with archive.open("large/zeros.txt", "w") as file:
            for _ in range(megabytes):
                file.write(bytes(2**20))
    return packed.getvalue()


def test_past_each_limit_comes_a_refusal_under_a_memory_cap(cluster):
    web, client = psutil.Process(cluster.pid), cluster.client
    web.rlimit(psutil.RLIMIT_DATA, (web.memory_info().data + 256 * 2**20, psutil.RLIM_INFINITY))
    tool = {"type": "function", "function": {"name": "look"}}
    chats = {
        "SOTTO_MAX_MESSAGES": {"messages": [user("Hi")] * 10_001},
        "SOTTO_MAX_TOOLS": {"tools": [tool] * 513},
        "SOTTO_MAX_JSON_DEPTH": {"deep": json.loads("[" * 101 + "]" * 101)},
        "1,000": {"thinking": {"max_tool_iterations": 1001}},
    }
    try:
        for named, fields in chats.items():
            assert named in client.chat(**fields).error["message"]
        for path in ("/v1/chat/completions", "/v1/responses", "/api/skills/", "/admin/login/"):
            chunked = client.post(path, content=(b" " * 2**20 for _ in range(300)))
            assert (chunked.status_code, "SOTTO_MAX_BODY_BYTES" in chunked.text) == (413, True)
        for filling in (b"[", b"[],", b'{"a":{}},'):
            wide = client.post("/v1/chat/completions", content=b"[" + filling * 3 * 2**20)
            assert "SOTTO_MAX_JSON_VALUES" in wide.text
        skill = {"name": "large", "description": "Large.", "body": "a" * 2**21}
        assert "limit" in client.post("/api/skills/", json=skill).text
        bomb = client.post("/api/skills/import/", files={"file": ("bomb.zip", zip_of_zeros(300))})
        assert "over the limit of 100 MB" in bomb.text
        assert client.chat().status == 200
    finally:
        web.rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY,) * 2)
