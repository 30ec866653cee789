import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from threading import Event, current_thread, main_thread

import pytest
from django.db.backends.utils import CursorWrapper

from sotto_app.models import Model, Run
from sotto_app.services.platform import process
from sotto_app.services.worker import event_loop, heartbeat
from tests.support.environment import eventually
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call, refuse


def test_a_queued_run_is_carried_to_its_answer(sotto, upstream, tool, worker):
    add_tool(sotto, tool)
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    run = reaches(queue(sotto, server_tools=["look"]), "completed")
    assert [step.text for step in steps(run.id, "answer")] == ["Done."]
    assert results(upstream.bodies[-1]) == ["found"]


def test_an_upstreams_refusal_fails_the_run(sotto, upstream, worker):
    upstream.will(refuse("No such model."))
    assert "No such model." in reaches(queue(sotto), "failed").error


def test_two_workers_hold_many_runs_at_once_and_none_twice(sotto, upstream, hold, new_worker):
    upstream.will(Say("Done.", hold=hold))
    run_ids = [queue(sotto) for _ in range(30)]
    new_worker(), new_worker()
    eventually(lambda: upstream.open == 30)
    hold.set()
    assert all(reaches(run_id, "completed") for run_id in run_ids)
    assert len(upstream.seen) == 30


def test_runs_past_a_workers_limit_wait_their_turn(sotto, upstream, hold, settings, new_worker):
    settings.SOTTO_WORKER_RUNS = 2
    upstream.will(Say("Done.", hold=hold))
    *_, last = [queue(sotto) for _ in range(3)]
    new_worker()
    eventually(lambda: upstream.open == 2)
    assert Run.objects.get(id=last).status == "queued"
    hold.set()
    reaches(last, "completed")


def test_the_sweeper_publishes_a_lost_message_again_and_a_repeated_message_is_harmless(
    sotto, upstream, new_worker, monkeypatch
):
    published = []
    monkeypatch.setattr(event_loop, "DELIVERY_SECONDS", 600)
    monkeypatch.setattr(process, "publish", lambda *message: published.append(message))
    monkeypatch.setattr(process, "is_broker_down", Event())
    run_id, worker = queue(sotto), new_worker()
    eventually(lambda: published == [("sotto.take_run", run_id)] * 2)
    assert Run.objects.get().status == "queued"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda message: worker.loop.execute(*message), published[:2]))
    assert (Run.objects.get().status, len(upstream.seen)) == ("completed", 1)


def test_a_stopping_worker_releases_a_run_in_a_model_call(sotto, upstream, hold, new_worker):
    upstream.will(Say("Never.", hold=hold), Say("Done."))
    run_id, first = queue(sotto), new_worker()
    eventually(lambda: upstream.open)
    first.stop()
    assert Run.objects.values_list("status", "crashes").get() == ("queued", 0)
    new_worker()
    reaches(run_id, "completed")


@pytest.mark.parametrize(("grace", "result"), [(30, "found"), (0, "outcome unknown")])
def test_a_stopping_worker_gives_a_tool_time_to_answer(
    sotto, upstream, tool, hold, new_worker, monkeypatch, grace, result
):
    monkeypatch.setattr(event_loop, "GRACE_SECONDS", grace)
    add_tool(sotto, tool)
    tool.will(Raw(b"found", hold=hold))
    upstream.will(Say(tool_calls=[call("look")]), Say("Never.", hold=hold), Say("Done."))
    run_id, first = queue(sotto, server_tools=["look"]), new_worker()
    eventually(lambda: tool.open)
    other_id = queue(sotto)
    eventually(lambda: upstream.open)
    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(first.stop)
        reaches(other_id, "queued") if grace else stopped.result()
        hold.set()
    assert (Run.objects.get(id=run_id).status, len(upstream.seen)) == ("queued", 2)
    new_worker()
    reaches(run_id, "completed")
    assert result in steps(run_id, "tool_result")[0].text
    assert len(tool.seen) == 1


def test_the_status_counts_workers_and_the_queue(sotto, upstream, hold, new_worker):
    upstream.will(Say("Done.", hold=hold))
    queue(sotto)
    assert (heartbeat.read_status().workers, heartbeat.read_status().queued) == (0, 1)
    worker = new_worker()
    eventually(lambda: (heartbeat.read_status().workers, heartbeat.read_status().queued) == (1, 0))
    worker.stop()
    assert heartbeat.read_status().workers == 0


def test_the_trace_shows_that_old_results_were_shortened(sotto, upstream, tool, worker):
    Model.objects.create(name="scripted", context_tokens=4000)
    add_tool(sotto, tool)
    tool.will(Raw(b"x" * 3900))
    calls = [call("look", f"call_{page}", page=page) for page in range(3)]
    upstream.will(Say(tool_calls=calls), Say("Done."))
    run = reaches(queue(sotto, server_tools=["look"]), "completed")
    oldest, *_, newest = results(upstream.bodies[-1])
    assert len(oldest) < 400 and len(newest) == 3900
    trace = sotto.get(f"/api/runs/{run.id}/").json()["steps"]
    assert any("are shortened" in step.get("text", "") for step in trace)
    assert [len(step["result"]) for step in trace if "result" in step] == [3900] * 3


def test_the_last_of_1000_steps_cost_the_database_what_the_first_did(
    sotto, upstream, tool, new_worker, monkeypatch
):
    rounds, execute = 250, CursorWrapper._execute  # Each round is four steps.
    sizes = defaultdict(list)  # of each round's statements

    def measured(cursor, sql, parameters, *rest):
        # Renewing a lease goes by the clock, and names no step or count of tokens.
        if re.search("sotto_app_step|tokens", sql) and current_thread() is not main_thread():
            sizes[len(upstream.seen)].append(len(sql) + len(str(parameters)))
        return execute(cursor, sql, parameters, *rest)

    def reply(body):
        page = 1000 + len(upstream.seen)
        return Say(tool_calls=[call("look", page=page)]) if page <= 1000 + rounds else Say("Done.")

    add_tool(sotto, tool)
    upstream.script = reply
    run_id = queue(sotto, server_tools=["look"], thinking={"max_tool_iterations": 1000})
    monkeypatch.setattr(CursorWrapper, "_execute", measured)
    new_worker()
    eventually(lambda: len(upstream.seen) > rounds, 120)
    assert len(steps(reaches(run_id, "completed").id)) > 1000
    first, last = ([n for r in range(at, at + 10) for n in sizes[r]] for at in (1, rounds - 9))
    assert 0 < len(last) <= len(first)
    assert sum(last) <= sum(first) * 1.02  # Positions and token counts have more digits.
