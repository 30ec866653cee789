import asyncio
import threading

import pytest

from sotto_app.core.turns import Call
from sotto_app.models import Run, Tool
from sotto_app.services.tools.registry import call_tool
from sotto_app.services.traces.reading import load_run
from tests.support.environment import eventually
from tests.support.runs import expire_lease, queue, reaches
from tests.support.tools import add_tool, error_in, results
from tests.support.upstream import Raw, Say, call


def look(client, upstream):
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    client.chat(server_tools=["look"])
    return results(upstream.bodies[-1])[0]


def planned(client):
    return load_run(Run.objects.get(pk=client.chat(server_tools=["look"]).run_id))


def call_later(run):
    return asyncio.run(call_tool(run, Call("call_1", "look", "{}"), "key")).text


def test_loopback_is_refused_on_a_public_server_unless_it_is_listed(
    sotto, upstream, service, configure
):
    configure(SOTTO_HOST="0.0.0.0")
    assert "SOTTO_ALLOWED_NETWORKS" in error_in(look(sotto, upstream))
    assert service.seen == []
    configure(SOTTO_ALLOWED_NETWORKS=["127.0.0.0/8"])
    assert look(sotto, upstream) == "{}"


def test_loopback_is_refused_behind_a_proxy(site, upstream):
    client = site.serve(
        "--no-worker", ALLOWED_HOSTS="sotto.example", UPSTREAM_BASE_URL=upstream.url
    ).client
    add_tool(client, upstream)
    assert "SOTTO_ALLOWED_NETWORKS" in error_in(look(client, upstream))


def test_a_worker_follows_where_the_server_listened(sotto, service, configure):
    private = planned(sotto)
    configure(SOTTO_HOST="0.0.0.0")
    public = planned(sotto)
    configure(SOTTO_HOST="127.0.0.1")
    assert (call_later(private), "loopback" in error_in(call_later(public))) == ("{}", True)


@pytest.mark.parametrize(
    ("method", "change", "reason"),
    [
        ("DELETE", None, "removed"),
        ("PATCH", {"enabled": False}, "disabled"),
        ("PATCH", {"needs_approval": True}, "need approval"),
    ],
)
def test_a_tool_taken_away_since_planning_is_an_error(sotto, service, method, change, reason):
    run = planned(sotto)
    sotto.request(method, "/api/tools/look/", json=change)
    assert (reason in error_in(call_later(run)), service.seen) == (True, [])


def test_a_run_and_a_grant_follow_a_renamed_tool(sotto, new_client, service, new_upstream):
    client = new_client(allowed_tools=["look"])
    run = planned(client)
    sotto.patch("/api/tools/look/", json={"name": "see"})
    add_tool(sotto, namesake := new_upstream())
    assert (call_later(run), namesake.seen) == ("{}", [])
    assert [client.chat(server_tools=[name]).status for name in ("see", "look")] == [200, 403]


def test_a_tool_taken_from_the_key_since_planning_is_an_error(sotto, new_client, service):
    run = planned(new_client(allowed_tools=["look"]))
    sotto.patch(f"/api/keys/{run.key_id}/", json={"allowed_tools": []})
    assert ("no longer use" in error_in(call_later(run)), service.seen) == (True, [])


@pytest.mark.parametrize(("then", "now"), [(True, False), (False, True)])
def test_a_resumed_run_asks_for_approval_if_either_time_did(
    sotto, upstream, service, new_worker, then, now
):
    sotto.patch("/api/tools/look/", json={"needs_approval": then})
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    run_id = queue(sotto, server_tools=["look"])
    sotto.patch("/api/tools/look/", json={"needs_approval": now})
    new_worker()
    reaches(run_id, "awaiting_approval")
    assert service.seen == []
    assert sotto.post(f"/api/runs/{run_id}/approve/", json={}).is_success
    reaches(run_id, "completed")
    assert results(upstream.bodies[-1]) == ["{}"]


@pytest.mark.parametrize(
    ("then", "method", "now"), [(True, "PATCH", False), (False, "PATCH", True), (True, "DELETE", 0)]
)
def test_a_lost_call_is_repeated_only_if_it_was_and_is_retry_safe(
    sotto, upstream, service, new_worker, then, method, now
):
    sotto.patch("/api/tools/look/", json={"retry_safe": then})
    service.will(Raw(b"late", hold=(hold := threading.Event())), Raw(b"again"))
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    run_id, _ = queue(sotto, server_tools=["look"]), new_worker()
    eventually(lambda: service.open)
    sotto.request(method, "/api/tools/look/", json={"retry_safe": now})
    expire_lease(run_id)
    reaches(run_id, "completed")
    hold.set()
    assert error_in(*results(upstream.bodies[-1])).startswith("outcome unknown")
    assert len(service.seen) == 1


def test_headers_sealed_under_another_key_stop_the_call(sotto, upstream, service, configure):
    sotto.patch("/api/tools/look/", json={"headers": {"X-Key": "tool-secret"}})
    configure(SECRET_KEY="another")
    assert ("SECRET_KEY" in error_in(look(sotto, upstream)), service.seen) == (True, [])
    assert Tool.objects.get().header_names == ["X-Key"]
