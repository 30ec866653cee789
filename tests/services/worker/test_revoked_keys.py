"""A run stops before its next model or tool call once its key is revoked."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sotto_app.models import ApiKey, Run
from sotto_app.services.access.keys import revoke
from tests.support.environment import eventually
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call, refuse


@pytest.fixture(params=["foreground", "background"])
def revoke_during(request, sotto, tool, hold, new_worker):
    """Start a run, revoke its key while `server` is being called, and return the failed run."""

    def run(server):
        add_tool(sotto, tool)
        with ThreadPoolExecutor() as pool:
            if request.param == "background":
                queue(sotto, server_tools=["look"]), new_worker()
            else:
                reply = pool.submit(sotto.chat, server_tools=["look"])
            try:
                eventually(lambda: server.open)
                revoke(ApiKey.objects.get())
            finally:
                hold.set()
        if request.param == "foreground":
            assert reply.result().status == 401
        failed = reaches(Run.objects.get().id, "failed")
        assert "revoked" in failed.error
        return failed

    return run


def test_no_tool_is_called(revoke_during, upstream, tool, hold):
    upstream.will(Say(tool_calls=[call("look")], hold=hold), Say("Never."))
    run = revoke_during(upstream)
    assert (len(upstream.seen), tool.seen) == (1, [])
    assert "was not made" in steps(run.id, "tool_result")[0].text


def test_the_model_is_not_called_after_a_tool(revoke_during, upstream, tool, hold):
    upstream.will(Say(tool_calls=[call("look")]), Say("Never."))
    tool.will(Raw(b"found", hold=hold))
    run = revoke_during(tool)
    assert (len(upstream.seen), steps(run.id, "tool_result")[0].text) == (1, "found")


def test_a_failed_model_call_is_not_tried_again(revoke_during, upstream, hold):
    busy = refuse("Busy.", 503)
    busy.hold = hold
    upstream.will(busy, Say("Never."))
    revoke_during(upstream)
    assert len(upstream.seen) == 1


def test_a_queued_run_makes_no_call_and_other_keys_go_on(sotto, new_client, upstream, new_worker):
    stopped, other = queue(new_client("leaver")), queue(sotto)
    revoke(ApiKey.objects.get(name="leaver"))
    new_worker()
    assert reaches(stopped, "failed") and reaches(other, "completed")
    assert len(upstream.seen) == 1
