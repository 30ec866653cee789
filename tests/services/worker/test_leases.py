"""A dead owner is played by a lease that has run out. test_processes.py kills real ones."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from sotto_app.core.steps import ToolStartedStep
from sotto_app.models import Run
from sotto_app.services.runs import background
from sotto_app.services.traces import storage
from sotto_app.services.traces.reading import load_run
from sotto_app.services.traces.recorder import LeaseLost, TraceRecorder
from tests.support.environment import eventually
from tests.support.runs import expire_lease, queue, reaches, steps
from tests.support.tools import add_tool, error_in, results
from tests.support.upstream import Raw, Say, call


def abandon(run_id):
    past = timezone.now() - timedelta(seconds=1)
    Run.objects.filter(id=run_id).update(status="running", lease_expires_at=past)


@pytest.fixture
def taken_in_a_tool(sotto, upstream, tool, hold, new_worker):
    """A run that goes to a second worker while the first still waits for its tool."""

    def run(**flags):
        add_tool(sotto, tool, **flags)
        tool.will(Raw(b"late", hold=hold), Raw(b"found"))
        upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
        run_id, _ = queue(sotto, server_tools=["look"]), new_worker()
        eventually(lambda: tool.open)
        expire_lease(run_id)
        return reaches(run_id, "completed").id

    return run


def test_a_retry_safe_tool_is_called_again_with_the_same_key(taken_in_a_tool, upstream, tool):
    taken_in_a_tool(retry_safe=True)
    first, second = (seen.headers["Idempotency-Key"] for seen in tool.seen)
    assert (first, results(upstream.bodies[-1])) == (second, ["found"])


def test_any_other_tool_is_reported_as_outcome_unknown(taken_in_a_tool, upstream, tool):
    run_id = taken_in_a_tool()
    assert error_in(results(upstream.bodies[-1])[0]).startswith("outcome unknown")
    assert len(tool.seen) == 1
    assert [step.kind for step in steps(run_id, "notice")] == ["resumed"]


def test_what_an_earlier_owner_writes_is_refused(sotto):
    (row,) = background.claim([queue(sotto)])
    recorder = TraceRecorder(load_run(row), 0, row.lease_epoch, background=True)
    expire_lease(row.id)
    with pytest.raises(LeaseLost):
        asyncio.run(recorder.save([ToolStartedStep(name="look", call_id="call")]))
    assert (steps(row.id, "tool_started"), Run.objects.get().status) == ([], "queued")


def test_leases_are_renewed_while_a_model_takes_its_time(
    short_lease, sotto, upstream, hold, worker
):
    def expiries():
        return list(Run.objects.filter(status="running").values_list("lease_expires_at", flat=True))

    upstream.will(Say("Done.", hold=hold))
    queue(sotto)
    with ThreadPoolExecutor() as pool:
        pool.submit(sotto.chat)
        try:
            first = eventually(lambda: len(found := expiries()) == 2 and found)
            eventually(lambda: len(now := expiries()) == 2 and min(now) > max(first))
        finally:
            hold.set()


def test_a_web_process_fails_a_foreground_run_whose_process_died(short_lease, sotto):
    run_id = sotto.chat().run_id
    abandon(run_id)
    assert "stopped before its reply" in reaches(run_id, "failed").error


def test_a_run_that_keeps_killing_its_workers_is_ended(sotto):
    run_id = queue(sotto)
    for _ in range(background.MAX_CRASHES):
        assert Run.objects.get().status == "queued"
        expire_lease(run_id)
    assert "died 10 times" in reaches(run_id, "failed").error


@pytest.mark.parametrize(("crashes", "held", "taken"), [(3, 0, 6), (6, 0, 4), (6, 3, 1), (9, 1, 0)])
def test_a_worker_takes_fewer_suspects_the_more_crashes_they_were_in(sotto, crashes, held, taken):
    run_ids = [queue(sotto) for _ in range(6)]
    Run.objects.update(crashes=crashes)
    assert background.find_claimable(20, held) == run_ids[:taken]


def test_the_last_suspects_run_one_at_a_time_until_they_get_somewhere(
    sotto, upstream, tool, hold, new_worker
):
    add_tool(sotto, tool)
    tool.will(Raw(b"found", delay=600))
    upstream.script = lambda body: (
        Say(tool_calls=[call("look")], hold=hold) if "tools" in body else Say("Done.")
    )
    first, second = queue(sotto, server_tools=["look"]), queue(sotto)
    Run.objects.update(crashes=background.ALONE_CRASHES)
    new_worker()
    eventually(lambda: upstream.open)
    reaches(queue(sotto), "completed")
    assert Run.objects.get(id=second).status == "queued"
    hold.set()
    reaches(second, "completed")
    assert Run.objects.values_list("status", "crashes").get(id=first) == ("running", 0)
    tool.stop()


def test_a_tools_result_outlasts_an_outage_of_the_database(
    sotto, upstream, tool, hold, worker, monkeypatch
):
    def down(changes):
        refused.append(changes)
        raise OperationalError("connection refused")

    add_tool(sotto, tool)
    tool.will(Raw(b"found", hold=hold))
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    run_id, refused = queue(sotto, server_tools=["look"]), []
    eventually(lambda: tool.open)
    with monkeypatch.context() as outage:
        outage.setattr(storage, "write", down)
        hold.set()
        eventually(lambda: len(refused) > 2)
    reaches(run_id, "completed")
    assert (results(upstream.bodies[-1]), len(tool.seen)) == (["found"], 1)


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_machine_whose_clock_is_wrong_neither_takes_nor_loses_live_leases(
    sotto, monkeypatch, hours
):
    if connection.vendor != "postgresql":
        pytest.skip("SQLite serves one machine, which has one clock.")
    (healthy,), now = background.claim([queue(sotto)]), timezone.now
    queued = queue(sotto)
    with monkeypatch.context() as skewed:
        skewed.setattr(timezone, "now", lambda: now() + timedelta(hours=hours))
        background.recover_expired()
        (own,) = background.claim([queued])
    background.recover_expired()
    assert list(Run.objects.values_list("status", flat=True)) == ["running"] * 2
    assert abs(own.lease_expires_at - healthy.lease_expires_at) < timedelta(seconds=20)
