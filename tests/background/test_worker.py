import threading

from sotto_app.services.runs import background
from tests.support.environment import eventually
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool, results
from tests.support.upstream import Say, call


def test_a_queued_run_is_carried_to_its_answer(sotto, upstream, tool, worker):
    add_tool(sotto, tool)
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    run = reaches(queue(sotto, server_tools=["look"]), "completed")
    assert [step.text for step in steps(run.id, "answer")] == ["Done."]
    assert results(upstream.bodies[-1]) == ["found"]


def test_cancelling_drops_the_model_call(sotto, upstream, worker):
    upstream.will(Say("Never.", hold=threading.Event()))
    run_id = queue(sotto)
    eventually(lambda: upstream.open)
    assert background.cancel(run_id) == "cancelled"
    eventually(lambda: upstream.abandoned)
    assert [step.type for step in steps(run_id)] == ["notice"]
