"""A dead owner is played by a lease that has run out. test_processes.py kills real ones."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import OperationalError
from django.utils import timezone

from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.services.runs import leases
from sotto_app.services.runs.storage import store
from sotto_app.services.runs.storage.journal import Journal
from sotto_app.services.runs.storage.plans import load_run
from sotto_app.services.runs.storage.writer import LeaseLost
from tests.support.environment import eventually
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool, error_in, results
from tests.support.upstream import Raw, Say, call


def abandon(run_id):
    past = timezone.now() - timedelta(seconds=1)
    Run.objects.filter(id=run_id).update(status="running", lease_expires_at=past)


def lapse(run_id):
    abandon(run_id)
    leases.sweep()


@pytest.fixture
def taken_in_a_tool(sotto, upstream, tool, hold, new_worker):
    """A run that goes to a second worker while the first still waits for its tool."""

    def run(**flags):
        add_tool(sotto, tool, **flags)
        tool.will(Raw(b"late", hold=hold), Raw(b"found"))
        upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
        run_id, _ = queue(sotto, server_tools=["look"]), new_worker()
        eventually(lambda: tool.open)
        lapse(run_id)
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
    assert [step.data["kind"] for step in steps(run_id, "notice")] == ["resumed"]


def test_what_an_earlier_owner_writes_is_refused(sotto):
    (row,) = leases.claim([queue(sotto)])
    journal = Journal(load_run(row), 0, row.lease_epoch, background=True)
    lapse(row.id)
    with pytest.raises(LeaseLost):
        asyncio.run(journal.save([Step("tool_started")]))
    assert (steps(row.id), Run.objects.get().status) == ([], "queued")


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
    for _ in range(leases.MOST_CRASHES):
        assert Run.objects.get().status == "queued"
        lapse(run_id)
    assert "died 10 times" in reaches(run_id, "failed").error


@pytest.mark.parametrize(("crashes", "held", "taken"), [(3, 0, 6), (6, 0, 4), (6, 3, 1), (9, 1, 0)])
def test_a_worker_takes_fewer_suspects_the_more_crashes_they_were_in(sotto, crashes, held, taken):
    run_ids = [queue(sotto) for _ in range(6)]
    Run.objects.update(crashes=crashes)
    assert leases.next_queued(20, held) == run_ids[:taken]


def test_the_last_suspects_run_one_at_a_time_until_they_get_somewhere(
    sotto, upstream, tool, hold, new_worker
):
    add_tool(sotto, tool)
    tool.will(Raw(b"found", delay=600))
    upstream.script = lambda body: (
        Say(tool_calls=[call("look")], hold=hold) if "tools" in body else Say("Done.")
    )
    first, second = queue(sotto, server_tools=["look"]), queue(sotto)
    Run.objects.update(crashes=leases.ALONE_CRASHES)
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
        outage.setattr(store, "write", down)
        hold.set()
        eventually(lambda: len(refused) > 2)
    reaches(run_id, "completed")
    assert (results(upstream.bodies[-1]), len(tool.seen)) == (["found"], 1)
