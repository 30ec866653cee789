import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.environment import eventually
from tests.support.tools import add_tool, results
from tests.support.upstream import Say, call, refuse


def by_seed(*replies):
    """A reply for each sample, whatever order they arrive in, and the last for the choice."""
    return lambda body: replies[-1 if "Candidate 1" in str(body) else body["seed"]]


def trace(sotto, answer, kind):
    steps = sotto.get(f"/api/runs/{answer.run_id}/").json()["steps"]
    return [(step["branch"], step["text"]) for step in steps if step["type"] == kind]


def test_the_samples_that_could_settle_the_vote_are_asked_for_at_the_same_time(sotto, upstream):
    upstream.will(Say("4", hold=(hold := threading.Event())))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(sotto.chat, thinking={"samples": 5})
        eventually(lambda: upstream.open == 3)
        hold.set()
    assert answer.result().content == "4"


def test_each_sample_has_its_own_seed_and_its_own_branch(sotto, upstream):
    upstream.script = by_seed(*(Say(f"<think>Way {n}</think>{a}") for n, a in enumerate("544")))
    answer = sotto.chat(thinking={"samples": 3}, seed=0)
    assert (answer.content, answer.reasoning) == ("4", "Way 1")
    assert sorted(trace(sotto, answer, "thinking")) == [(0, "Way 0"), (1, "Way 1"), (2, "Way 2")]
    assert "2 of 3 samples agree" in trace(sotto, answer, "notice")[0][1]


def test_json_answers_agree_whatever_the_order_of_their_keys(sotto, upstream):
    upstream.script = by_seed(Say('{"a": 0}'), Say('{"a": 1, "b": 2}'), Say('{"b":2,"a":1}'))
    answer = sotto.chat(thinking={"samples": 3}, seed=0, response_format={"type": "json_object"})
    assert answer.content == '{"a": 1, "b": 2}'


def test_a_sample_that_fails_is_done_without(sotto, upstream, stream):
    upstream.script = by_seed(Say("5"), refuse("No."), Say("4"), Say("4"))
    answer = sotto.chat(thinking={"samples": 4}, seed=0, stream=stream)
    assert answer.content == "4"
    assert [branch for branch, _ in trace(sotto, answer, "error")] == [1]


def test_an_answer_is_given_even_if_the_call_to_choose_fails(sotto, upstream):
    upstream.script = by_seed(Say("Apples"), Say("Pears"), refuse("No."))
    answer = sotto.chat(thinking={"samples": 2}, seed=0)
    assert answer.content == "Apples"
    assert "the call to choose failed" in trace(sotto, answer, "notice")[-1][1]


def test_samples_fail_when_the_request_itself_is_refused(sotto, upstream):
    upstream.will(refuse("No."))
    assert sotto.chat(thinking={"samples": 3}).status == 400


def test_a_server_side_tool_is_called_once_for_all_samples(sotto, upstream, new_upstream):
    add_tool(sotto, tool := new_upstream())
    upstream.script = lambda body: Say("4") if results(body) else Say(tool_calls=[call("look")])
    answer = sotto.chat(thinking={"samples": 4}, server_tools=["look"])
    assert (answer.content, len(tool.seen)) == ("4", 1)
    assert [len(results(body)) for body in upstream.bodies] == [0, 1, 1, 1]
