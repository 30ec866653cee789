from sotto_app.models import Run, Setup
from sotto_app.models.runs import PLAN_VERSION
from tests.support.runs import queue, reaches


def test_a_plan_with_fields_from_a_newer_version_can_be_read(sotto, reviewer):
    made = sotto.post("/v1/responses", json={"model": "scripted", "input": "Hello?"}).json()
    run = Run.objects.get()
    shared = run.setup.body
    for part in (run.plan, run.plan["thinking"], shared["limits"], shared["targets"][0]["profile"]):
        part["from_the_future"] = True
    run.save()
    Setup.objects.update(body=shared)
    assert run.plan["version"] == run.plan_version == PLAN_VERSION
    assert sotto.get(f"/v1/responses/{made['id']}").json()["output"] == made["output"]
    assert reviewer.get(f"/admin/sotto_app/run/{run.id}/", follow=True).status_code == 200


def test_a_plan_of_a_newer_version_is_neither_claimed_nor_forked(sotto, new_worker):
    newer, known = queue(sotto), queue(sotto)
    Run.objects.filter(id=newer).update(plan_version=PLAN_VERSION + 1)
    new_worker()
    reaches(known, "completed")
    assert Run.objects.get(id=newer).status == "queued"
    assert sotto.post(f"/api/runs/{newer}/fork/", json={"position": 0}).status_code == 409
