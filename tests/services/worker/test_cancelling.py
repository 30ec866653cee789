from concurrent.futures import ThreadPoolExecutor

from sotto_app.models import Run
from tests.support.environment import eventually
from tests.support.runs import queue, reaches, steps
from tests.support.upstream import Say


def cancel(client, run_id):
    return client.post(f"/api/runs/{run_id}/cancel/")


def test_cancelling_drops_the_model_call(sotto, upstream, hold, worker):
    upstream.will(Say("Never.", hold=hold))
    run_id = queue(sotto)
    eventually(lambda: upstream.open)
    assert cancel(sotto, run_id).json() == {"id": str(run_id), "status": "cancelled"}
    eventually(lambda: upstream.abandoned)
    assert [step.text for step in steps(run_id, "notice")] == [
        "The run was cancelled by the key 'administrator'."
    ]


def test_a_cancelled_run_is_not_taken_from_the_queue(sotto, upstream, new_worker):
    cancel(sotto, queue(sotto))
    new_worker()
    reaches(queue(sotto), "completed")
    assert len(upstream.seen) == 1


def test_cancelling_reaches_a_foreground_run_and_its_client(sotto, upstream, hold, stream):
    upstream.will(Say("This is never said to its end.", hold=hold))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(sotto.chat, stream=stream)
        cancel(sotto, eventually(Run.objects.first).id)
        assert "cancelled" in answer.result().error["message"]
    assert Run.objects.get().status == "cancelled"
    eventually(lambda: not upstream.open)


def test_a_run_that_has_ended_stays_as_it_is(sotto):
    assert cancel(sotto, sotto.chat().run_id).json()["status"] == "completed"


def test_a_key_cancels_only_its_own_runs(new_client):
    owner, other = new_client("owner"), new_client("other")
    run_id = queue(owner)
    assert [cancel(client, run_id).status_code for client in (other, owner)] == [404, 200]
