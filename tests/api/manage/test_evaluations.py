import shutil
import subprocess

import pytest

from tests.support.client import user
from tests.support.docs import example
from tests.support.environment import clean_environment, eventually, missing
from tests.support.upstream import Say

ROWS = "input,expected\n" + "".join(f"Question {n},4\n" for n in range(6))


@pytest.fixture
def sums(sotto):
    made = sotto.post("/api/test-sets/", json={"name": "sums"}).json()
    assert sotto.post(f"/api/test-sets/{made['id']}/import/", content=ROWS).json()["added"] == 6
    return f"/api/test-sets/{made['id']}/"


@pytest.mark.parametrize(("candidates_answer", "code"), [("It is 4.", 0), ("It is 14.", 1)])
def test_the_manuals_script_fails_on_a_drop(sotto, sums, upstream, worker, candidates_answer, code):
    if not (shutil.which("jq") and shutil.which("curl")):
        missing("jq and curl")
    upstream.script = lambda body: Say("4" if body["model"] == "current" else candidates_answer)
    variables = clean_environment(SOTTO_URL=sotto.url, SOTTO_API_KEY=sotto.key)
    script = example("evaluations.md", "has_regression")
    ran = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (code, b"")


def test_a_report_has_its_rates_and_failures(sotto, sums, upstream, worker):
    upstream.script = lambda body: Say("5" if "Question 2" in str(body) else "4")
    made = sotto.post("/api/evaluations/", json={"test_set": "sums", "models": ["scripted"]}).json()
    path = f"/api/evaluations/{made['id']}/"
    (variant,) = eventually(lambda: sotto.get(path).json()["report"])["variants"]
    assert (variant["passed"], variant["total"], variant["error_count"]) == (5, 6, 0)
    (failed,) = sotto.get(f"{path}trials/?verdict=failed").json()["results"]
    assert (failed["case"], failed["answer"]) == (2, "5")


def test_an_evaluation_is_cancelled_and_deleted(sotto, sums):
    made = sotto.post("/api/evaluations/", json={"test_set": "sums", "models": ["scripted"]}).json()
    assert (made["status"], made["runs_total"], made["report"]) == ("queued", 6, None)
    assert sotto.post(f"/api/evaluations/{made['id']}/cancel/").json()["status"] == "cancelled"
    assert sotto.request("DELETE", f"/api/evaluations/{made['id']}/").status_code == 204


def test_a_case_is_made_listed_and_sent_back(sotto, sums):
    sotto.post("/api/test-sets/", json={"name": "cities"})
    new = {"test_set": "cities", "messages": [user("Capital?")], "expected": "Lima"}
    case = sotto.post("/api/cases/", json=new).json()
    assert sotto.get("/api/cases/?test_set=cities").json()["results"] == [case]
    assert sotto.request("PUT", f"/api/cases/{case['id']}/", json=case).json()["check"] == "answer"
    assert "not a number" in sotto.patch(f"/api/cases/{case['id']}/", json={"check": "number"}).text


def test_a_faulty_file_adds_nothing_and_a_repeated_one_nothing_new(sotto, sums):
    faulty = sotto.post(f"{sums}import/", content="input,expected\nNew,4\nEmpty,\n")
    assert faulty.status_code == 400 and "Line 3" in faulty.text
    assert sotto.post(f"{sums}import/", content=ROWS).json()["known"] == 6
    assert sotto.get(sums).json()["case_count"] == 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"test_set": "absent"}, "absent"),
        ({"effort": ["low"]}, "efforts"),
        ({"skills": ["absent"]}, "no skill"),
        ({"concurrency": 0}, "at once"),
    ],
)
def test_a_faulty_evaluation_is_refused(sotto, sums, change, cause):
    reply = sotto.post("/api/evaluations/", json={"test_set": "sums", "models": ["m"]} | change)
    assert reply.status_code == 400 and cause in reply.text


@pytest.mark.parametrize("route", ["test-sets", "cases", "evaluations"])
def test_an_ordinary_key_is_refused(new_client, route):
    assert new_client().get(f"/api/{route}/").status_code == 403
