import json

from sotto_app.models import Judge, JudgeScore, Model
from sotto_app.services.review import indexing
from tests.support.environment import eventually
from tests.support.upstream import Say


def add_judge(name="tone", price=0, **fields):
    Model.objects.get_or_create({"input_price": 0, "output_price": price}, name="grader")
    given = {"rubric": "The answer is kind.", "model": "grader", "sample_percent": 100}
    return Judge.objects.create(name=name, **given | fields)


def read_material(body):
    return json.loads(body["messages"][-1]["content"])


def echo_and_judge(body):
    """Answer with the question. As the judge, give the score that the answer ends with."""
    if body["model"] != "grader":
        return Say(body["messages"][-1]["content"])
    answer = read_material(body)["answer"]
    return Say(f"It says {answer}.\nScore: {answer[-1]}")


def list_judge_calls(upstream):
    return [body for body in upstream.bodies if body["model"] == "grader"]


def wait_for_scores():
    """Sample the runs that have ended, and return every score once a worker has finished them."""
    indexing.catch_up()
    eventually(lambda: not JudgeScore.objects.filter(status__in=JudgeScore.UNFINISHED).exists())
    return list(JudgeScore.objects.order_by("run_id", "judge_id"))
