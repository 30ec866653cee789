import json
import re

from django.core.files.uploadedfile import SimpleUploadedFile

from sotto_app.models import Case, Evaluation, Run, TestSet
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.runs import reaches
from tests.support.upstream import Say

ADMIN = "/admin/sotto_app"
MARKUP = '"></textarea><script>alert(1)</script><img src=x>'


def upload(client, address, data):
    file = SimpleUploadedFile("cases.csv", data)
    return client.post(address, {"name": "Sums", "file": file}, follow=True).text


def test_importing_a_file_twice_adds_its_cases_once(reviewer):
    data = b"input,expected\nOne?,1\nTwo?,2\n"
    assert "Cases imported: 2." in upload(reviewer, f"{ADMIN}/testset/add/", data)
    again = upload(reviewer, f"{ADMIN}/testset/{TestSet.objects.get().pk}/change/", data)
    assert ("Already in the set: 2." in again, Case.objects.count()) == (True, 2)


def test_a_faulty_file_imports_nothing(reviewer):
    page = upload(reviewer, f"{ADMIN}/testset/add/", b"input,expected,check\na,b,\nc,d,<b>")
    assert "Line 3: There is no check named &#x27;&lt;b&gt;" in page
    assert not TestSet.objects.exists()


def test_a_case_written_by_hand_must_have_a_check_that_works(reviewer):
    case = {"test_set": TestSet.objects.create(name="Sums").pk, "input": "A\r\nB"}
    case |= {"check_kind": "number", "expected": "four"}
    assert "is not a number" in reviewer.post(f"{ADMIN}/case/add/", case).text
    reviewer.post(f"{ADMIN}/case/add/", case | {"expected": "4"})
    assert Case.objects.get().messages == [user("A\nB")]


def test_a_forks_untouched_message_stays_as_it_was(sotto, upstream, worker, reviewer):
    parent = sotto.chat(" One\0\ntwo ").run_id
    page = f"{ADMIN}/run/{parent}/fork/"
    reviewer.post(page, {"position": 0, "model": "scripted", "message": " One\ufffd\r\ntwo "})
    reaches(Run.objects.get(origin="fork").id, "completed")
    assert upstream.bodies[1] == upstream.bodies[0]


def test_a_fork_can_be_compared_with_its_original_and_its_other_forks(sotto, reviewer):
    parent, _ = sotto.chat().run_id, sotto.chat()
    one, two = (sotto.post(f"/api/runs/{parent}/fork/", json={"position": 0}) for _ in range(2))
    page = reviewer.get(f"{ADMIN}/run/{one.json()['id']}/compare/").text
    assert re.findall(r'"\?with=([\w-]+)', page) == [parent, two.json()["id"]]


def test_text_stays_text_on_every_page(sotto, upstream, worker, reviewer):
    text = f"{MARKUP}\0\ud800"
    upstream.will(Say(f"<think>{text}</think>{text}"))
    first, second = (sotto.chat([user(text)] * n, model=MARKUP).run_id for n in (1, 2))
    reviewer.post(f"{ADMIN}/run/{second}/rate/", {"score": 5})
    reviewer.post(f"{ADMIN}/case/from-run/{second}/")
    case = Case.objects.get()
    form = {"test_set": case.test_set_id, "models": MARKUP, "plain": "on", "concurrency": 1}
    report = reviewer.post(f"{ADMIN}/evaluation/add/", form).url
    eventually(Evaluation.objects.filter(status="completed").exists)
    for address in (
        "/admin/playground/",
        f"{ADMIN}/run/{first}/fork/",
        f"{ADMIN}/run/{first}/compare/?with={MARKUP}",
        f"{ADMIN}/run/{first}/compare/?with={second}",
        f"{ADMIN}/case/?q=alert",
        f"{ADMIN}/case/{case.pk}/change/",
        f"{ADMIN}/testset/{case.test_set_id}/change/",
        f"{ADMIN}/evaluation/",
        report,
    ):
        page = reviewer.get(address).text
        assert "&lt;script&gt;alert" in page, address
        assert "<script>alert" not in page and "<img src=x" not in page, address


def test_each_page_needs_its_permission(sotto, member):
    run = sotto.chat().run_id
    reading = [f"{ADMIN}/run/{run}/{page}/" for page in ("fork", "compare")]
    reading.append(f"{ADMIN}/case/from-run/{run}/")
    trying = [
        "/admin/playground/turn/",
        f"{ADMIN}/evaluation/add/",
        f"{ADMIN}/evaluation/1/change/",
    ]
    for group, barred in (("Skill author", reading), ("Operator", reading + trying)):
        client = member(group)
        assert {client.post(address).status_code for address in barred} == {403}


def test_a_bad_turn_in_the_playground_is_refused(reviewer):
    turn = {"model": "scripted", "messages": json.dumps([{"role": "user"}])}
    refused = reviewer.post("/admin/playground/turn/", turn)
    assert (refused.status_code, "content" in refused.json()["error"]) == (400, True)


def test_an_evaluation_can_be_deleted_with_its_trials(reviewer):
    evaluation = Evaluation.objects.create(name="Old", status="completed")
    evaluation.trials.create(case=0, variant=0)
    reviewer.post(f"{ADMIN}/evaluation/{evaluation.pk}/delete/", {"post": "yes"})
    assert not Evaluation.objects.exists()
