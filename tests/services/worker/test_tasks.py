"""The stock `celery -A sotto_site` command, against `sotto serve --no-worker`."""

import json
import time
from uuid import UUID

import psutil
import pytest

from tests.support.client import Client
from tests.support.environment import eventually
from tests.support.upstream import Raw, Say


@pytest.fixture
def serve(site, upstream):
    site.variables["UPSTREAM_BASE_URL"] = upstream.url
    return lambda: site.serve("--no-worker")


def queue(client):
    return client.sdk().responses.create(model="scripted", input="Go.", background=True).id


def read_status(client, response_id):
    return client.sdk().responses.retrieve(response_id).status


def test_a_run_completes_on_the_default_broker_and_each_queue_has_its_own_work(
    site, serve, upstream, new_upstream, hold
):
    site.variables["SOTTO_ALLOWED_NETWORKS"] = "127.0.0.1"
    (receiver := new_upstream()).will(Raw({}))
    upstream.will(Say("Done."), Say("Never.", hold=hold))
    worker, server = site.celery("worker", "-Q", "sotto"), serve()
    made = server.client.post("/api/keys/", json={"name": "app", "webhook_url": receiver.url})
    with Client(server.url, made.json()["key"]) as client:
        first = queue(client)
        eventually(lambda: read_status(client, first) == "completed", 90)
        second = queue(client)
        eventually(lambda: upstream.open, 60)
        messages = site.folder / "data/queue/messages"
        eventually(lambda: [*messages.glob("*.sotto.jobs.msg")] == [*messages.iterdir()] != [])
        worker.popen.terminate()
        assert worker.popen.wait(60) == 0
        run_path = f"/api/runs/{UUID(second[5:])}/"
        assert (client.get(run_path).json()["status"], receiver.seen) == ("queued", [])
        site.celery("worker", "-Q", "sotto.jobs")
        eventually(lambda: receiver.seen, 90)
        assert client.get(run_path).json()["status"] == "queued"
    assert "Traceback" not in worker.output


def test_on_redis_a_run_is_an_active_task_and_runs_go_on_without_redis(
    site, serve, upstream, redis_server, hold
):
    def list_active():
        inspection = site.celery("inspect", "active", "--json", "--timeout", "3")
        if inspection.popen.wait(90):
            return []
        (tasks,) = json.loads(inspection.output.splitlines()[-1]).values()
        return [(task["name"], task["args"]) for task in tasks]

    site.variables |= {"REDIS_URL": redis_server.url, "SOTTO_WORKER_RUNS": 1}
    upstream.will(Say("Done.", hold=hold))
    worker, client = site.celery("worker"), serve().client
    eventually(lambda: site.celery("status").popen.wait(90) == 0, 90)
    first = queue(client)
    eventually(lambda: upstream.open, 60)
    prefetched = queue(client)
    assert eventually(list_active, 60) == [("sotto.take_run", [str(UUID(first[5:]))])]

    redis_server.stop()
    eventually(lambda: "Cannot connect" in worker.output or worker.popen.poll(), 60)
    run_ids = [first, prefetched, queue(client)]
    assert worker.popen.poll() is None, worker.output
    hold.set()
    eventually(lambda: {read_status(client, id) for id in run_ids} == {"completed"}, 60)
    worker.popen.terminate()
    assert worker.popen.wait(60) == 0


def test_a_pool_other_than_threads_is_refused(site):
    worker = site.celery("worker", "--pool", "solo")
    assert (worker.popen.wait(90), "needs the threads pool" in worker.output) == (1, True)


def test_a_worker_that_starts_on_a_full_disk_works_once_there_is_room(site, serve):
    client = serve().client
    first, worker = queue(client), psutil.Process(site.start("worker").pid)
    worker.rlimit(psutil.RLIMIT_FSIZE, (0, psutil.RLIM_INFINITY))  # Every write to a file fails.
    eventually(lambda: any("sqlite3" in file.path for file in worker.open_files()), 60)
    time.sleep(2)
    worker.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
    eventually(lambda: read_status(client, first) == "completed", 30)
    assert "restored" not in client.get(f"/api/runs/{UUID(first[5:])}/").text
