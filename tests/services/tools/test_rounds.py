"""Tool rounds as a chat client meets them."""

import itertools
import json
import threading

import pytest

from sotto_app.models import Model, Run
from sotto_app.services.tools.registration import register_declared
from tests.support.client import user
from tests.support.tools import add_tool, error_in, offered, results
from tests.support.upstream import Raw, Say, call, refuse

OWN_TOOL = {"type": "function", "function": {"name": "wave", "parameters": {"type": "object"}}}


@pytest.fixture
def ask(sotto, service, stream):
    return lambda *messages, **fields: sotto.chat(
        *messages, **{"server_tools": ["look"], "stream": stream} | fields
    )


def written(arguments, id="call_1"):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}}


def keeps_calling(arguments):
    """A model that calls for as long as it may."""
    return lambda body: (
        Say("My best guess.")
        if body.get("tool_choice") == "none" or "tools" not in body
        else Say(tool_calls=[call("look", f"call_{len(body['messages'])}", **next(arguments))])
    )


def cities():
    return ({"city": f"Town {number}"} for number in itertools.count())


def steps(answer, kind):
    return list(Run.objects.get(pk=answer.run_id).steps.filter(type=kind))


def test_the_client_gets_thinking_and_an_answer_but_no_server_call(ask, upstream):
    first = Say("<thinking>I should look.</thinking>", tool_calls=[call("look", city="Oslo")])
    upstream.will(first, Say("<thinking>Now I know.</thinking>Cold."))
    answer = ask()
    assert (answer.content, answer.calls, answer.finish) == ("Cold.", [], "stop")
    assert answer.reasoning == "I should look.\n\nNow I know."
    assert answer.usage["prompt_tokens"] == 40
    assert results(upstream.bodies[1]) == ['{"city": "Oslo"}']


def test_calls_of_one_turn_run_together_and_come_back_in_order(ask, sotto, upstream, service):
    all_arrived = threading.Event()

    def answer_when_all_are_here(body):
        if len(service.seen) == 3:
            all_arrived.set()
        return Raw(body["city"].encode(), hold=all_arrived, delay=0.05 * (body["city"] == "a"))

    service.script = answer_when_all_are_here
    sotto.patch("/api/tools/look/", json={"timeout_seconds": 5})
    upstream.will(Say(tool_calls=[call("look", city, city=city) for city in "abc"]), Say("Done."))
    assert ask().content == "Done."
    assert results(upstream.bodies[1]) == ["a", "b", "c"]
    assert len({seen.headers["Idempotency-Key"] for seen in service.seen}) == 3


def test_every_failure_reaches_the_model_as_an_error(ask, sotto, upstream, service):
    add_tool(sotto, service, "slow", timeout_seconds=0.1)
    moved = Raw({}, status=302, headers={"Location": f"{service.origin}/look"})
    replies = {"broken": Raw(b"Boom", status=500), "moved": moved, "slow": Raw({}, delay=5)}
    service.script = lambda body: replies[body["city"]]
    calls = {
        "HTTP 500: Boom": call("look", "a", city="broken"),
        "redirect": call("look", "b", city="moved"),
        "timed out": call("slow", city="slow"),
        "not of type 'string'": call("look", "c", city=7),
        "no tool named absent": call("absent"),
        "in the middle of a value": written('{"city": "Os'),
    }
    upstream.will(Say(tool_calls=list(calls.values())), Say("Sorry."))
    assert ask(server_tools=["look", "slow"]).content == "Sorry."
    for expected, result in zip(calls, results(upstream.bodies[1]), strict=True):
        assert expected in error_in(result)
    assert len(service.seen) == 3


def test_arguments_are_repaired_and_the_history_stays_valid_json(ask, upstream, service):
    slips = ["{'city': 'Oslo',}", '```json\n{"city": "Oslo"}\n```', '{"city": "Oslo"']
    slips.append(json.dumps('{"city": "Oslo"}'))
    upstream.will(Say(tool_calls=[written(s, f"c{n}") for n, s in enumerate(slips)]), Say("Cold."))
    assert ask().content == "Cold."
    assert service.bodies == [{"city": "Oslo"}] * 4
    (turn,) = [m for m in upstream.bodies[1]["messages"] if m.get("tool_calls")]
    assert all(type(json.loads(c["function"]["arguments"])) is dict for c in turn["tool_calls"])


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"', ""])
def test_calls_in_a_reply_that_was_cut_off_are_not_made(ask, upstream, service, arguments):
    upstream.will(Say(tool_calls=[written(arguments)], finish="length"), Say("Never mind."))
    assert (ask().content, service.seen) == ("Never mind.", [])
    assert "cut off" in error_in(*results(upstream.bodies[1]))


def test_a_mixed_turn_hands_back_the_clients_call_and_restores_the_rest(ask, upstream, service):
    upstream.will(Say(tool_calls=[call("look", city="Oslo"), call("wave")]), Say("Both done."))
    first = ask(tools=[OWN_TOOL])
    assert (first.calls, first.finish) == ([call("wave")], "tool_calls")
    assert offered(upstream.bodies[0]) == ["wave", "look"]
    waved = {"role": "tool", "tool_call_id": "call_wave", "content": "Waved."}
    second = ask([user("What is two and two?"), first.message, waved], tools=[OWN_TOOL])
    assert (second.content, len(service.seen)) == ("Both done.", 1)
    turn, *answered = upstream.bodies[1]["messages"][-3:]
    assert [each["id"] for each in turn["tool_calls"]] == ["call_look", "call_wave"]
    assert {m["tool_call_id"]: m["content"] for m in answered} == {
        "call_look": '{"city": "Oslo"}',
        "call_wave": "Waved.",
    }


def test_the_next_turn_extends_what_the_model_was_sent(ask, upstream):
    upstream.will(Say(tool_calls=[call("look", city="Oslo")]), Say("Cold."))
    ask([user("Weather?"), ask("Weather?").message, user("Thanks.")])
    before, after = (body["messages"] for body in upstream.bodies[1:])
    assert after[: len(before)] == before


def test_a_forced_tool_choice_holds_for_the_first_round_only(ask, upstream):
    upstream.will(Say(tool_calls=[call("look")]), Say("Cold."))
    ask(tool_choice={"type": "function", "function": {"name": "look"}})
    first, second = (body.get("tool_choice", "auto") for body in upstream.bodies)
    assert (first["function"]["name"], second) == ("look", "auto")


def test_a_model_that_repeats_one_call_is_stopped(ask, upstream, service):
    upstream.script = keeps_calling(itertools.repeat({"city": "Oslo"}))
    answer = ask(thinking={"max_tool_iterations": 1000})
    assert (answer.content, len(service.seen)) == ("My best guess.", 5)
    assert "repeating" in steps(answer, "notice")[0].body["text"]


@pytest.mark.parametrize(
    ("limit", "rounds"),
    [({}, 8), ({"SOTTO_MAX_RUN_TOKENS": 50}, 3), ({"SOTTO_MAX_RUN_SECONDS": 0.0001}, 1)],
    ids=["rounds", "tokens", "time"],
)
def test_when_a_limit_runs_out_the_model_gives_its_best_answer(
    ask, upstream, service, configure, limit, rounds
):
    configure(**limit)
    upstream.script = keeps_calling(cities())
    answer = ask()
    assert (answer.content, answer.finish, len(service.seen)) == ("My best guess.", "stop", rounds)
    assert "best answer" in upstream.bodies[-1]["messages"][-1]["content"]


def test_a_model_that_calls_on_after_its_last_round_still_ends(ask, upstream, service):
    upstream.will(Say(tool_calls=[call("look")]))
    answer = ask(thinking={"max_tool_iterations": 2})
    assert (answer.calls, answer.finish, len(service.seen)) == ([], "length", 2)
    assert "ran out" in answer.content


def test_a_long_result_is_cut_for_the_trace_and_more_for_the_model(
    ask, upstream, service, configure
):
    configure(SOTTO_MAX_TOOL_RESULT_BYTES=5000, SOTTO_TOOL_RESULT_CHARACTERS=1000)
    service.will(Raw(b"x" * 100_000))
    upstream.will(Say(tool_calls=[call("look")]), Say("Long."))
    (kept,), (shown,) = steps(ask(), "tool_result"), results(upstream.bodies[1])
    assert len(kept.body["text"]) == 5000 and kept.body["text"].endswith("5,000 bytes.]")
    assert shown.startswith("x" * 1000 + "\n[") and len(shown) < 1200


def test_the_oldest_results_are_shortened_as_the_context_fills(ask, upstream, service):
    Model.objects.create(name="small", context_tokens=1000)
    service.will(Raw(b"x" * 900))
    calls = [call("look", city, city=city) for city in "abcd"]
    upstream.will(Say(tool_calls=calls), Say("Done."))
    answer = ask(model="small")
    shortened = [len(result) < 900 for result in results(upstream.bodies[1])]
    assert shortened == [True, True, False, False]
    assert "shortened" in steps(answer, "notice")[0].body["text"]


@pytest.mark.parametrize(
    "too_long",
    [
        refuse("Too long.", code="context_length_exceeded"),
        refuse("The input token count (14020) exceeds the maximum number of tokens allowed."),
        refuse("Range of input length should be [1, 129024]"),
        refuse("tokens in request more than max tokens allowed"),
        refuse(
            "Requested token count exceeds the model's maximum context length",
            503,
            {"Retry-After": "60"},
        ),
    ],
)
def test_the_oldest_result_is_shortened_when_the_upstream_finds_it_too_long(
    ask, upstream, service, too_long
):
    service.will(Raw(b"x" * 900))
    looks = [Say(tool_calls=[call("look", city, city=city)]) for city in "ab"]
    upstream.will(*looks, too_long, Say("Done."))
    assert ask().content == "Done."
    assert [len(result) < 900 for result in results(upstream.bodies[-1])] == [True, False]


def test_a_context_error_that_shortening_cannot_mend_reaches_the_client(ask, upstream, service):
    service.will(Raw(b"x" * 900))
    upstream.will(Say(tool_calls=[call("look")]), refuse("No.", code="context_length_exceeded"))
    assert (ask().error["code"], len(upstream.seen)) == ("context_length_exceeded", 3)


def test_several_choices_are_refused(ask, upstream):
    answer = ask(n=2)
    assert (answer.status, answer.error["param"], upstream.seen) == (400, "n", [])


def test_a_call_that_needs_approval_ends_the_reply_and_waits(ask, sotto, upstream, service, stream):
    add_tool(sotto, service, "pay", needs_approval=True)
    upstream.will(Say(tool_calls=[call("pay"), call("look")]))
    answer = ask(server_tools=["look", "pay"])
    assert (answer.calls, answer.finish) == ([], "stop")
    assert "pay needs approval" in answer.content
    assert [seen.path for seen in service.seen] == ["/look"]
    assert Run.objects.get(pk=answer.run_id).status == "awaiting_approval"
    assert answer.headers.get("X-Sotto-Run-Status") == (None if stream else "awaiting_approval")


def garble(text: str) -> str:
    return f"{text}\0\ud83d"


def test_nul_and_half_a_surrogate_pair_cost_no_result(ask, upstream, configure):
    configure(SOTTO_PYTHON_TOOLS=[f"{__name__}.garble"])
    register_declared()
    upstream.will(Say(tool_calls=[call("garble", text="\0")]), Say("Odd."))
    answer = ask(server_tools=["garble"])
    assert answer.content == "Odd."
    assert steps(answer, "tool_result")[0].body["text"] == "\0\0\ud83d"
    assert results(upstream.bodies[1])[0].startswith("\0\0")
