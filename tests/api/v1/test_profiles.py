"""Each provider's documented limits hold at every effort, whatever else the client sends."""

import pytest

from sotto_app.core.providers import PROVIDERS, get_profile
from sotto_app.core.thinking import EFFORTS
from tests.support.client import user
from tests.support.upstream import Raw, Say

TOOLS = [{"type": "function", "function": {"name": "look"}}]
THREE = {"low", "medium", "high"}
SAMPLING = {"temperature": 0.5, "top_p": 0.5, "presence_penalty": 1, "frequency_penalty": 1}
SAMPLING |= {"logprobs": True, "top_logprobs": 1, "logit_bias": {"1": 1}}

# The values of `reasoning_effort` that a model takes.
TAKES = {
    ("openai", "gpt-4.1"): set(),
    ("openai", "gpt-5-chat-latest"): set(),
    ("openai", "o3"): THREE,
    ("openai", "gpt-5-mini"): THREE | {"minimal"},
    ("openai", "gpt-5.1"): THREE | {"none"},
    ("azure", "gpt-5.4"): THREE | {"none", "xhigh"},
    ("openai", "gpt-6-astra"): THREE | {"xhigh"},  # `max` goes to the Responses API.
    ("vllm", "Qwen3-8B"): set(EFFORTS) - {"none"},
    ("ollama", "qwen3"): THREE | {"none", "max"},
    ("ollama", "llama3.1"): {"none"},
    ("lmstudio", "gpt-oss-20b"): THREE | {"none"},
    ("deepseek", "deepseek-v4"): {"low", "high", "max"},
    ("groq", "qwen/qwen3-32b"): {"none", "default"},
    ("groq", "openai/gpt-oss-120b"): THREE,
    ("groq", "llama-3.3-70b"): set(),
    ("mistral", "mistral-medium-latest"): {"none", "high"},
    ("mistral", "mistral-large-2512"): set(),
    ("mistral", "mistral-large-latest"): THREE,
    ("mistral", "magistral-small-latest"): {"none", "high"},
    ("mistral", "zai-glm-5"): {"low", "high", "max"},
    ("groq", "qwen/qwen3.8-27b"): THREE | {"none"},
    ("openai", "gpt-6.1-terra"): THREE | {"none", "xhigh"},
    ("openai", "chat-latest"): {"medium"},
    ("gemini", "gemini-2.5-flash"): {"none"},
    ("gemini", "gemini-2.5-pro"): set(),
    ("openrouter", "openai/gpt-5.2"): set(),
}


@pytest.fixture
def sent(sotto, upstream, settings):
    """What an upstream of this provider is sent for one request."""

    def ask(provider, model, messages="Hello.", **fields):
        settings.UPSTREAM_PROVIDER = provider
        upstream.script = lambda body: (
            Raw({"status": "completed", "output": []}) if "input" in body else Say("Yes.")
        )
        assert sotto.chat(messages, model=model, **fields).status == 200
        return upstream.bodies[-1]

    return ask


def test_every_effort_becomes_one_that_the_model_takes(sent):
    def used(provider, model):
        bodies = [sent(provider, model, reasoning_effort=effort) for effort in EFFORTS]
        assert not any("thinking_config" in str(b) and "reasoning_effort" in b for b in bodies)
        return {body["reasoning_effort"] for body in bodies if "reasoning_effort" in body}

    assert {where: used(*where) for where in TAKES} == TAKES


@pytest.mark.parametrize(
    ("provider", "unknown", "newest"),
    [
        ("openai", "gpt-12", "gpt-6.3-astra"),
        ("openai", "gpt-7.1-nova", "gpt-6.3-astra"),
        ("openai", "gpt-7-pro", "gpt-5.5-pro"),
        ("openai", "gpt-7-chat-latest", "gpt-5.3-chat-latest"),
        ("anthropic", "claude-opus-10", "claude-opus-5-5"),
        ("anthropic", "claude-ballad-1", "claude-opus-5-5"),
        ("gemini", "gemini-10-flash", "gemini-4-argon"),
        ("groq", "qwen/qwen4-30b", "qwen/qwen3.8-27b"),
        ("vllm", "Qwen/Qwen4-30B", "Qwen/Qwen3.8-27B"),
        ("mistral", "mistral-large-5", "mistral-large-4"),
        ("deepseek", "deepseek-v9", "deepseek-v4-pro"),
        ("openrouter", "anthropic/claude-ballad-1", "anthropic/claude-opus-5.5"),
        ("openrouter", "google/gemini-neon", "google/gemini-3.8-flash"),
    ],
)
def test_an_unknown_name_gets_its_familys_newest_rules(provider, unknown, newest):
    assert get_profile(provider, unknown) == get_profile(provider, newest)
    assert get_profile(provider, unknown).has_native_reasoning


@pytest.mark.parametrize(
    ("model", "switch"),
    [
        ("claude-haiku-5-5", "disabled"),
        ("claude-sonnet-5-5", "between_tools"),
        ("claude-opus-5-5", None),
    ],
)
def test_claudes_thinking_is_turned_off_in_the_models_own_way(
    sotto, upstream, configure, model, switch
):
    configure(UPSTREAM_PROVIDER="anthropic")
    sotto.chat(model=model, reasoning_effort="none")
    assert upstream.bodies[0].get("thinking", {}).get("type") == switch


def test_a_messages_client_may_think_only_between_tools(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="anthropic")
    thinking = {"type": "between_tools"}
    body = {"model": "claude-sonnet-5-5", "max_tokens": 99, "messages": [user("Hello.")]}
    sotto.post("/v1/messages", json=body | {"thinking": thinking})
    assert upstream.bodies[0]["thinking"] == thinking


def test_gemini_gets_no_penalties(sent):
    assert not [name for name in sent("gemini", "gemini-3.8-flash", **SAMPLING) if "penal" in name]


def test_openrouter_takes_every_effort(sent):
    body = sent("openrouter", "openai/gpt-5.2", reasoning_effort="max")
    assert body["reasoning"] == {"effort": "max"}


def test_llamacpp_gets_its_switch_and_its_budget(sent):
    off = sent("llamacpp", "qwen3", thinking={"enabled": False})
    assert off["chat_template_kwargs"] == {"enable_thinking": False}
    assert (
        sent("llamacpp", "qwen3", thinking={"budget_tokens": 99})["reasoning_budget_tokens"] == 99
    )


def test_a_reasoner_at_openai_gets_sampling_only_while_it_does_not_reason(sent):
    for provider in ("openai", "azure"):
        refused = {*SAMPLING, "max_tokens"}
        assert not refused & sent(provider, "gpt-5.2", max_tokens=99, **SAMPLING).keys()
        assert not refused & sent(provider, "gpt-5", reasoning_effort="none", **SAMPLING).keys()
        assert "top_p" in sent(provider, "gpt-5.2", reasoning_effort="none", **SAMPLING)


def test_the_responses_api_is_used_only_where_chat_would_refuse(sent):
    def uses_it(model, **fields):
        return "input" in sent("openai", model, **fields)

    assert uses_it("gpt-5.4", tools=TOOLS) and uses_it("gpt-5-pro")
    assert uses_it("gpt-6-astra", tools=TOOLS, reasoning_effort="none")
    assert not uses_it("gpt-5.2", tools=TOOLS) and not uses_it("gpt-5.6")
    assert (
        sent("openai", "gpt-5.6", tools=TOOLS, reasoning_effort="none")["reasoning_effort"]
        == "none"
    )


def test_ollama_gets_neither_tool_choice_nor_max_completion_tokens(sent):
    body = sent("ollama", "qwen3", tools=TOOLS, tool_choice="auto", max_completion_tokens=99)
    assert body["max_tokens"] == 99 and not {"tool_choice", "max_completion_tokens"} & body.keys()
    assert "tools" not in sent("ollama", "qwen3", tools=TOOLS, tool_choice="none")


def test_no_provider_gets_the_developer_role_several_choices_or_sottos_fields(sent):
    messages = [{"role": role, "content": "Be brief."} for role in ("system", "developer")]
    for provider in PROVIDERS.keys() - {"anthropic"}:
        fields = {"n": 2, "skills": [], "server_tools": [], "thinking": {"effort": "low"}}
        body = sent(provider, "plain", [*messages, user("Hello.")], **fields)
        roles = [message["role"] for message in body["messages"]]
        prefill = ["assistant"] if provider in ("llamacpp", "vllm") else []
        assert roles == ["system", "user", *prefill], provider
        assert not {"n", "skills", "server_tools"} & body.keys()
        assert "effort" not in body.get("thinking", {})


def test_mistral_gets_no_field_that_its_schema_lacks(sent):
    fields = SAMPLING | {"store": False, "verbosity": "low", "prompt_cache_retention": "24h"}
    known = {"model", "messages", "temperature", "top_p", "presence_penalty", "frequency_penalty"}
    known |= {"logprobs", "top_logprobs"}
    assert sent("mistral", "mistral-large-2512", **fields).keys() == known


def test_a_budget_leaves_room_for_the_answer_under_a_joint_cap(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="anthropic")
    sotto.chat(model="claude-sonnet-4-5", max_completion_tokens=4000)
    assert upstream.bodies[0]["thinking"]["budget_tokens"] == 2000


def test_gpt_oss_gets_its_effort_at_any_provider(sotto, upstream):
    sotto.chat(model="openai/gpt-oss-120b", reasoning_effort="max")
    assert upstream.bodies[0]["reasoning_effort"] == "high"
