"""The mechanism, on a real model. It is tiny, so nothing here is about the quality of answers.

TEST_MODEL_REQUESTS sets how many requests each test makes.
"""

import json
import os
from functools import partial

import pytest

pytestmark = pytest.mark.shared

TOPICS = [
    "rain",
    "bread",
    "the moon",
    "a bicycle",
    "sleep",
    "salt",
    "bees",
    "glass",
    "tides",
    "tea",
]
QUESTIONS = [f"{verb} {topic}." for verb in ("Describe", "Name one fact about") for topic in TOPICS]
QUESTIONS = QUESTIONS[: int(os.environ.get("TEST_MODEL_REQUESTS", 1))]


@pytest.fixture
def ask(sotto, smol, configure, stream):
    configure(UPSTREAM_BASE_URL=smol, UPSTREAM_API_KEY="")
    return partial(sotto.chat, model="smol", stream=stream, seed=1)


def test_staged_gives_reasoning_and_an_answer(ask):
    for question in QUESTIONS:
        answer = ask(question, thinking={"mode": "staged", "effort": "minimal"}, max_tokens=40)
        assert answer.reasoning.strip() and answer.content.strip(), answer


def test_a_budget_holds(ask):
    answer = ask("Plan a week in Rome.", thinking={"budget_tokens": 32}, max_tokens=20)
    assert 0 < answer.usage["completion_tokens_details"]["reasoning_tokens"] <= 32
    assert answer.reasoning.strip() and answer.content.strip()


def test_json_comes_with_reasoning_beside_it(ask):
    city = {"type": "string", "maxLength": 20}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    shape = {"name": "place", "schema": schema | {"additionalProperties": False}}
    form = {"type": "json_schema", "json_schema": shape}
    answer = ask("What is France's capital?", response_format=form, reasoning_effort="minimal")
    assert json.loads(answer.content).keys() == {"city"}
    assert answer.reasoning.strip()


def test_llamacpp_s_own_messages_api_serves_as_an_upstream(ask, sotto):
    sotto.post("/api/models/", json={"name": "smol", "profile": {"api": "messages"}})
    answer = ask(QUESTIONS[0], thinking={"mode": "staged", "effort": "minimal"}, max_tokens=20)
    assert answer.reasoning.strip() and answer.content.strip(), answer
    steps = sotto.get(f"/api/runs/{answer.run_id}/").json()["steps"]
    calls = [step["data"] for step in steps if step["type"] == "model_call"]
    assert [data.get("estimated") for data in calls] == [None, None]
    assert sotto.get("/api/models/smol/").json()["profile"] == {"api": "messages"}


def test_a_prefill_makes_a_model_think_that_ignores_the_tags(ask):
    answer = ask(
        "What is 6 times 7? Give only the answer.", reasoning_effort="minimal", max_tokens=40
    )
    assert answer.reasoning.strip() and answer.content.strip(), answer
    assert not answer.reasoning.startswith("<thinking>")  # The server may repeat the prefill.
