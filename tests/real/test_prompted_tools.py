"""llama.cpp drops `tools` for SmolLM2 without a word, so Sotto offers them through the prompt."""

import json

import pytest

from sotto_app.models import Model
from sotto_app.services.operations.model_check import Fit, check_model
from tests.support.client import user

pytestmark = pytest.mark.shared

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}


@pytest.fixture(autouse=True)
def behind_sotto(server, smol, configure):
    configure(UPSTREAM_BASE_URL=smol, UPSTREAM_API_KEY="")


@pytest.mark.parametrize(("stream", "effort"), [(False, "none"), (True, "minimal")])
def test_a_client_side_tool_round_trip(sotto, stream, effort):
    Model.objects.create(name="smol", profile={"tools": "prompted"})
    tools = [{"type": "function", "function": WEATHER}]
    fields = {"tools": tools, "stream": stream, "reasoning_effort": effort, "temperature": 0}
    history = [user("What is the weather in Paris?")]
    asked = sotto.chat(history, model="smol", max_tokens=100, **fields)
    [call] = asked.calls
    assert (asked.finish, call["function"]["name"]) == ("tool_calls", "get_weather")
    assert "Paris" in json.loads(call["function"]["arguments"])["city"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "It is 21 degrees and sunny."}
    answer = sotto.chat([*history, asked.message, result], model="smol", max_tokens=100, **fields)
    assert not answer.calls and ("21" in answer.content or "sunny" in answer.content), answer.calls


def test_the_check_finds_what_it_needs():
    assert check_model("smol").offer == Fit("staged", "prompted", opens_block=False)
