import asyncio
import json
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import openai
import pytest

from sotto_app import AnswerDelta, ThinkingConfig, ThinkingDelta, ThinkingEngine, ThinkingResult
from tests.support.client import user
from tests.support.environment import ROOT
from tests.support.upstream import Say, call, refuse

TOOLS = [{"type": "function", "function": {"name": "add", "strict": True}}]
ADDS = Say("<thinking>Add them.</thinking>", tool_calls=[call("add", a=2, b=2)])
ANSWERS = Say("<thinking>It says 4.</thinking>\nFour.")
QUESTION = [user("Two and two?")]


@pytest.fixture
def engine(upstream):
    def make(handler=None, client=openai.OpenAI, model="m", **options):
        handlers = {"add": handler} if handler else None
        sdk = client(base_url=upstream.url, api_key="k", max_retries=0)
        return ThinkingEngine(sdk, model, tools=TOOLS, tool_handlers=handlers, **options)

    upstream.will(ADDS, ANSWERS)
    return make


def add(a, b):
    return a + b


async def add_later(a, b):
    await asyncio.sleep(0)
    return a + b


def test_it_thinks_calls_a_handler_and_thinks_again(engine, upstream):
    result = engine(add).run(QUESTION, temperature=0)
    assert result.steps == [
        {"type": "thinking", "text": "Add them."},
        {"type": "tool_call", "name": "add", "arguments": '{"a": 2, "b": 2}'},
        {"type": "tool_result", "name": "add", "result": "4"},
        {"type": "thinking", "text": "It says 4."},
        {"type": "answer", "text": "Four."},
    ]
    assert result.as_openai_message() == {
        "role": "assistant",
        "content": "Four.",
        "reasoning_content": "Add them.\n\nIt says 4.",
    }
    assert (result.raw.usage.prompt_tokens, result.usage["prompt_tokens"]) == (20, 40)
    assert (upstream.bodies[1]["tools"], upstream.bodies[1]["temperature"]) == (TOOLS, 0)


def test_thinking_is_kept_across_tool_calls_and_the_callers_messages_are_not_changed(
    engine, upstream
):
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    engine(add).run(messages)
    assert "Add them." in upstream.bodies[1]["messages"][2]["content"]
    assert messages == [{"role": "system", "content": "Be brief."}, *QUESTION]


def test_calls_are_handed_back_when_there_are_no_handlers(engine):
    result = engine().run(QUESTION)
    assert (result.tool_calls, result.thinking) == ([call("add", a=2, b=2)], ["Add them."])
    assert result.as_openai_message()["content"] is None


@pytest.mark.parametrize(
    ("made", "error"),
    [
        (call("add", a=1, b="x"), "unsupported operand"),
        (call("subtract"), "no tool named subtract"),
        (call("add") | {"function": {"name": "add", "arguments": "{oops"}}, "invalid"),
    ],
)
def test_a_tools_error_goes_to_the_model(engine, upstream, made, error):
    upstream.will(Say(tool_calls=[made]), ANSWERS)
    assert engine(add).run(QUESTION).content == "Four."
    assert error in json.loads(upstream.bodies[1]["messages"][-1]["content"])["error"]


def test_a_final_answer_comes_when_the_rounds_run_out(engine, upstream):
    upstream.script = lambda body: ANSWERS if body.get("tool_choice") == "none" else ADDS
    result = engine(add, config=ThinkingConfig(max_tool_iterations=3)).run(QUESTION)
    assert (result.content, len(upstream.bodies)) == ("Four.", 4)


def test_a_model_that_never_stops_calling_still_ends_with_words(engine, upstream):
    upstream.will(ADDS)
    result = engine(add).run(QUESTION)
    assert sum(step["type"] == "tool_result" for step in result.steps) == 8
    assert "ran out" in result.content


def test_handlers_run_on_the_callers_thread(engine):
    threads = []
    engine(lambda a, b: threads.append(threading.current_thread())).run(QUESTION)
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("client", [openai.OpenAI, openai.AsyncOpenAI])
@pytest.mark.parametrize("handler", [add, add_later])
def test_sync_and_async_parts_mix_under_every_method(engine, upstream, client, handler):
    upstream.script = lambda body: ANSWERS if body["messages"][-1]["role"] == "tool" else ADDS
    blocking, awaited = engine(handler, client), engine(handler, client)

    async def main():
        streamed = [item async for item in awaited.astream(QUESTION)]
        return [await awaited.arun(QUESTION), streamed[-1], blocking.run(QUESTION)]

    results = [*asyncio.run(main()), blocking.run(QUESTION), list(blocking.stream(QUESTION))[-1]]
    assert [result.steps[2:] for result in results] == [results[0].steps[2:]] * 5
    assert results[0].steps[2]["result"] == "4"


def test_a_stream_gives_deltas_and_then_the_result(engine):
    *deltas, result = engine(add).stream(QUESTION)
    assert isinstance(result, ThinkingResult)
    assert "".join(d.text for d in deltas if type(d) is ThinkingDelta) == "Add them.\n\nIt says 4."
    assert [d.text for d in deltas if type(d) is AnswerDelta] == ["Four", "."]


@pytest.mark.parametrize("shape", [SimpleNamespace, MagicMock])
def test_any_object_with_the_right_attributes_is_a_client(shape):
    message = shape(content="Four.", reasoning_content="Easy.", tool_calls=None)
    client = shape(
        chat=shape(completions=shape(create=lambda **_: shape(choices=[shape(message=message)])))
    )
    result = ThinkingEngine(client, "deepseek-reasoner").run(QUESTION)
    assert (result.content, result.thinking) == ("Four.", ["Easy."])


def test_only_the_first_choice_of_a_stand_in_is_read():
    client = MagicMock()
    client.chat.completions.create().choices[0].message.content = "Four."
    assert ThinkingEngine(client, "m").run(QUESTION).content == "Four."


def test_each_block_of_thinking_is_listed_by_itself(engine, upstream):
    upstream.will(Say("<think>B\n\nb</think><thinking>C</thinking>Four.", reasoning="A"))
    assert engine().run(QUESTION).thinking == ["A", "B\n\nb", "C"]


def test_the_clients_own_exception_is_raised(engine, upstream):
    upstream.will(refuse("No."))
    with pytest.raises(openai.BadRequestError):
        engine().run(QUESTION)


def test_a_providers_switches_travel_beside_the_callers_extra_body(engine, upstream):
    engine(provider="deepseek").run(QUESTION, extra_body={"top_k": 1}, timeout=5)
    assert upstream.bodies[0].keys() >= {"thinking", "top_k", "reasoning_effort"}


def test_a_skill_from_the_folder_joins_the_system_prompt(engine, upstream):
    engine(skills_dir=ROOT / "skills_seed").run([user("Please review this pull request diff")])
    assert "## Skill: code-review" in upstream.bodies[0]["messages"][0]["content"]


def test_the_example_runs_with_the_standard_library_alone():
    command = [sys.executable, "-S", ROOT / "examples" / "offline.py"]
    done = subprocess.run(command, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "answer       We have 31 jars.", done.stderr


def test_tools_given_to_one_call_join_the_engine_s_own(engine, upstream):
    wave = {"type": "function", "function": {"name": "wave"}}
    upstream.will(ADDS, Say(tool_calls=[call("wave")]))
    result = engine(add).run(QUESTION, tools=[wave])
    assert [body["tools"] for body in upstream.bodies] == [[*TOOLS, wave]] * 2
    assert result.tool_calls == [call("wave")]
