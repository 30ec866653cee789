"""Each provider's rules as data, and the checks on an operator's changes to them.

A provider is a list of (pattern, fields). Every entry whose pattern is found in the model's name
applies, in order, so the general come first and the exceptions after.
"""

import re
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from sotto_app.core.dialects.upstream import UPSTREAM_DIALECTS
from sotto_app.core.messages import Json
from sotto_app.core.plan import Profile
from sotto_app.core.thinking import EFFORTS, list_model_strategies
from sotto_app.core.transcript import STRICTEST_CALL_ID

Rules = list[tuple[str, Json]]

ANY = ""
VISIBLE: Json = {"strategy": "visible_native"}
EFFORT: Json = {"effort_field": "reasoning_effort"}
EFFORT_OFF: Json = {"off": {"reasoning_effort": "none"}}
THREE_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
SAMPLING = [
    *("temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("logprobs", "top_logprobs", "logit_bias"),
]

ALWAYS_REASONS = r"deepseek-r1|reasoner|reasoning|qwq|gpt-oss|magistral|thinking"
CAN_REASON = (
    rf"{ALWAYS_REASONS}|qwen[3-9](?!b|.*(coder|instruct))|glm-(4\.[5-9]|[5-9]|latest)"
    r"|deepseek-v[4-9]|minimax-m[2-9]|kimi-k(2\.[5-9]|[3-9])|gemma-?[4-9](?![\db])|muse-spark"
)

# A name that Sotto has not seen, such as gpt-12 or gpt-daybreak, gets its family's newest rules.
NEW_GPT = r"gpt-([6-9]|\d\d(?!-turbo)|(?!oss|audio|realtime|image|neo|j\b|sw3)[a-z]+)|daybreak-"
GPT_5_6 = rf"gpt-5\.([6-9]|\d\d)|{NEW_GPT}"
GPT_5_4 = rf"gpt-5\.[45]|{GPT_5_6}"
OPENAI_REASONER = rf"(^|[/:])(o[1-9]|gpt-5(?!-chat|-search)|chat-latest|{NEW_GPT})"
MISTRAL_FAMILY = r"mi[sx]tral|ministral|magistral|devstral|codestral|pixtral"

OPENAI_REASONERS: Rules = [
    (
        OPENAI_REASONER,
        {
            **EFFORT,
            "strategy": "hidden_native",
            "efforts": THREE_EFFORTS,
            "thinks_with_json": True,
            "replay": "none",
            "refused": ["stop"],
            "refused_while_thinking": SAMPLING,
            "max_tokens_field": "max_completion_tokens",
        },
    ),
    (r"(^|[/:])gpt-5(?!\.|-chat)", {"efforts": {"xhigh": "high", "max": "high"}}),
    (r"(^|[/:])gpt-(5\.\d(?!.*(chat|pro|codex))|5\.3-codex$|6-(sol|luna)|6\.1-terra)", EFFORT_OFF),
    (r"(^|[/:])gpt-5\.[2-5]", {"efforts": {"minimal": "low", "max": "xhigh"}}),
    (rf"(^|[/:])({GPT_5_6})", {"efforts": {"minimal": "low"}}),
    (r"(^|[/:])gpt-5-pro", {"efforts": dict.fromkeys(EFFORTS, "high")}),
    (
        rf"(^|[/:])(gpt-5\.\d+|{NEW_GPT})[\w.-]*-pro\b",
        {"efforts": {"minimal": "medium", "low": "medium", "max": "xhigh"}},
    ),
    (
        rf"(^|[/:])((gpt-5\.\d+|{NEW_GPT})[\d.]*-chat|chat-latest|o\d.*deep-research)",
        {"efforts": dict.fromkeys(EFFORTS, "medium")},
    ),
]

TAKES_RESPONSES = (
    rf"^(gpt-4(o|\.1)|o[3-9]|gpt-5|chat-latest|{NEW_GPT})"
    r"(?!.*(audio|realtime|search-(preview|api)))"
)

OPENAI: Rules = [
    (ANY, {"late_instructions": True, "opaque_fields": [], "replay": "none"}),
    (ANY, {"call_id_pattern": ".{1,40}", "takes_cache_key": True, "takes_hosted_tools": True}),
    *OPENAI_REASONERS,
    (r"^gpt-5", {"max_tokens_field": "max_completion_tokens"}),
    (rf"^(ft:)?({GPT_5_4})(?!.*chat)", {"api": "responses_with_tools", "marks_phase": True}),
    (
        rf"{OPENAI_REASONER}.*-(pro|codex|deep-research|healthcare)|^gpt-daybreak",
        {"api": "responses"},
    ),
    (r"^gpt-5\.3-codex", {"marks_phase": True}),
]

CLAUDE_3 = r"claude-3\b"
CLAUDE_TO_4_5 = rf"{CLAUDE_3}|claude-[a-z]+-4([.-][0-5]\b|-\d{{8}}|$)"
CLAUDE_TO_4_6 = rf"{CLAUDE_TO_4_5}|claude-[a-z]+-4[.-]6\b"
CLAUDE_TO_5 = rf"{CLAUDE_3}|claude-[a-z]+-4\b|claude-(opus|sonnet)-5([.-]0\b|-\d{{8}}|$)"
CLAUDE_SAMPLING = ["temperature", "top_p", "top_k"]

ANTHROPIC: Rules = [
    (
        ANY,
        {
            **VISIBLE,
            "api": "messages",
            "auth": "anthropic",
            "on": {"thinking": {"type": "adaptive", "display": "summarized"}},
            "effort_field": "output_config.effort",
            "efforts": {"minimal": "low"},
            "thinks_with_json": True,
            "replay": "none",
            "opaque_fields": [],
            "call_id_pattern": "",  # The dialect has ids of its own, which can be turned back.
            "signs_history": True,
            "late_instructions": True,
            "refused": CLAUDE_SAMPLING,
            "takes_forced_call": False,
            "takes_prefill": False,
            "max_output_tokens": 128_000,
        },
    ),
    (
        CLAUDE_TO_5,
        {
            "off": {"thinking": {"type": "disabled"}},
            "takes_forced_call": True,
            "signs_history": False,
        },
    ),
    (
        r"claude-(fable|mythos)-(5([.-]0\b|-\d{8}|$)|preview)|claude-haiku-5[.-]5\b",
        {"takes_forced_call": True},
    ),
    (r"claude-haiku-5[.-]5\b", {"off": {"thinking": {"type": "disabled"}}}),
    (r"claude-sonnet-5[.-]5\b", {"off": {"thinking": {"type": "between_tools"}}}),
    (
        CLAUDE_TO_4_6,
        {
            "on": {"thinking": {"type": "adaptive"}},
            "efforts": {"minimal": "low", "xhigh": "high"},
            "refused": [],
            "refused_while_thinking": CLAUDE_SAMPLING,
        },
    ),
    (
        CLAUDE_TO_4_5,
        {
            "on": {"thinking": {"type": "enabled"}},
            "effort_field": "thinking.budget_tokens",
            "efforts": {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
            | dict.fromkeys(("xhigh", "max"), 30000),
            "budget_field": "thinking.budget_tokens",
            "min_budget": 1024,
            "thinks_with_forced_call": False,
            "takes_prefill": True,
            "max_output_tokens": 64_000,
        },
    ),
    (
        rf"{CLAUDE_3}|claude-[a-z]+-4([.-][01]\b|-\d{{8}}|$)",
        {"refused": ["response_format"], "max_output_tokens": 32_000},
    ),
    (r"claude-3(?![.-]7)", {"strategy": "prompted", "off": {}, "max_output_tokens": 4096}),
]

# These follow from the model, whoever serves it.
FAMILIES: Rules = [
    (
        r"deepseek-r1|qwq|qwen3.*thinking|qwen(3\.[5-9]|[4-9](?!b))|minimax-m[2-9]",
        {"usually_opens_block": True},
    ),
    (MISTRAL_FAMILY, {"call_id_pattern": STRICTEST_CALL_ID, "takes_user_after_tool": False}),
    (r"claude", {"call_id_pattern": "[a-zA-Z0-9_-]{1,64}"}),
    (rf"^(?!.*({CLAUDE_TO_5})).*claude", {"signs_history": True}),
]

PROVIDERS: dict[str, Rules] = {
    "generic": [
        (ALWAYS_REASONS, VISIBLE),
        (r"gpt-oss", {**EFFORT, "efforts": THREE_EFFORTS}),
        (
            r"^kimi-k(2\.[5-9]|2-thinking|[3-9])",
            {**VISIBLE, "replay": "reasoning_content", "replay_every_turn": True},
        ),
        *OPENAI_REASONERS,
    ],
    "openai": [(TAKES_RESPONSES, {"api": "responses_with_hosted_tools"}), *OPENAI],
    "azure": [*OPENAI, (ANY, {"auth": "azure"})],
    "vllm": [
        (
            ANY,
            {
                **EFFORT,
                "on": {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
                "off": {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
                "budget_field": "thinking_token_budget",
                "prefills_thinking": True,
                "prefill_fields": {"continue_final_message": True, "add_generation_prompt": False},
            },
        ),
        (CAN_REASON, VISIBLE),
        (r"gpt-oss", {"efforts": THREE_EFFORTS}),
    ],
    "ollama": [
        (
            ANY,
            {
                **EFFORT,
                **EFFORT_OFF,
                "efforts": {"minimal": "low", "xhigh": "max"},
                "replay": "reasoning",
                "refused": ["tool_choice"],
            },
        ),
        (CAN_REASON, VISIBLE),
    ],
    "llamacpp": [
        (
            ANY,
            {
                **EFFORT,
                "off": {"chat_template_kwargs": {"enable_thinking": False}},
                "budget_field": "reasoning_budget_tokens",
                "prefills_thinking": True,
            },
        ),
        (CAN_REASON, VISIBLE),
    ],
    "lmstudio": [(ANY, {**EFFORT, **EFFORT_OFF, "efforts": THREE_EFFORTS}), (CAN_REASON, VISIBLE)],
    "deepseek": [
        (
            ANY,
            {
                **VISIBLE,
                **EFFORT,
                "on": {"thinking": {"type": "enabled"}},
                "off": {"thinking": {"type": "disabled"}},
                "efforts": {"minimal": "low", "medium": "high", "xhigh": "max"},
                "thinks_with_json": True,
                "thinks_with_forced_call": False,
                "replay": "reasoning_content",
                "replay_every_turn": True,
            },
        ),
    ],
    "groq": [
        (ANY, {"replay": "reasoning", "opaque_fields": [], "thinks_with_json": True}),
        (CAN_REASON, {**VISIBLE, "on": {"reasoning_format": "parsed"}}),
        (
            r"qwen3",
            {**EFFORT_OFF, "on": {"reasoning_format": "parsed", "reasoning_effort": "default"}},
        ),
        (
            r"qwen(3\.([89]|\d\d)|[4-9])",
            {
                **EFFORT,
                **EFFORT_OFF,
                "efforts": THREE_EFFORTS,
                "on": {"reasoning_format": "parsed"},
            },
        ),
        (r"gpt-oss", {**EFFORT, "efforts": THREE_EFFORTS, "on": {"include_reasoning": True}}),
    ],
    "openrouter": [
        (
            ANY,
            {
                "effort_field": "reasoning.effort",
                "off": {"reasoning": {"enabled": False}},
                "thinks_with_json": True,
                "replay": "reasoning",
            },
        ),
        (rf"{CAN_REASON}|grok-[4-9]", VISIBLE),
        (OPENAI_REASONER, {"strategy": "hidden_native"}),
        (
            r"claude-(?![12]\b|instant|3\b(?![.-]7))|gemini-(?!1\b|2\.0|(pro|flash)-1)",
            {**VISIBLE, "budget_field": "reasoning.max_tokens", "min_budget": 1024},
        ),
    ],
    "mistral": [
        (
            ANY,
            {
                "replay": "parts",
                "opaque_fields": [],
                "thinks_with_json": True,
                "refused": [
                    *("stream_options", "user", "store", "service_tier", "safety_identifier"),
                    *("logit_bias", "verbosity", "prompt_cache_retention"),
                ],
                "takes_user_after_tool": True,  # Only the models' own templates do not.
                "renamed": {"seed": "random_seed"},
                "call_id_pattern": STRICTEST_CALL_ID,
            },
        ),
        (r"magistral", VISIBLE),
        (
            r"mistral-(small|medium)($|-(latest|2[6-9]|3[.-][5-9]|[4-9]))|mistral-medium-3$"
            r"|magistral-\w+-latest|deepseek-v[4-9]",
            {**VISIBLE, **EFFORT_OFF, "on": {"reasoning_effort": "high"}},
        ),
        (r"mistral-large-(latest|2[6-9]|[4-9])", {**VISIBLE, **EFFORT, "efforts": THREE_EFFORTS}),
        (
            r"glm-([5-9]|latest)",
            {**VISIBLE, **EFFORT, "efforts": {"minimal": "low", "medium": "high", "xhigh": "max"}},
        ),
    ],
    "gemini": [
        (
            ANY,
            {
                **VISIBLE,
                "on": {"extra_body": {"google": {"thinking_config": {"include_thoughts": True}}}},
                # `reasoning_effort` may not stand beside `thinking_config`, which summaries need.
                "effort_field": "extra_body.google.thinking_config.thinking_level",
                "efforts": THREE_EFFORTS,
                "thinks_with_json": True,
                "replay": "none",
                "refused": ["presence_penalty", "frequency_penalty"],
                "unsigned_call": {
                    "extra_content": {
                        "google": {"thought_signature": "skip_thought_signature_validator"}
                    }
                },
            },
        ),
        (
            r"gemini-2\.5",
            {
                "effort_field": "extra_body.google.thinking_config.thinking_budget",
                "efforts": {"minimal": 512, "low": 1024, "medium": 8192}
                | dict.fromkeys(("high", "xhigh", "max"), 24576),
                "budget_field": "extra_body.google.thinking_config.thinking_budget",
                "min_budget": 512,
            },
        ),
        (r"gemini-2\.5(?!.*pro)", EFFORT_OFF),
        (r"gemini-(1\b|2\.0)|gemma-[1-3]", {"strategy": "prompted", "unsigned_call": {}}),
        (r"gemma-[4-9]", {"effort_field": "", "unsigned_call": {}}),
        (r"gemma-[1-3]", {"system_role": False}),
    ],
    "anthropic": ANTHROPIC,
}

HOSTS = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure",
    "cognitiveservices.azure.com": "azure",
    "services.ai.azure.com": "azure",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "openrouter.ai": "openrouter",
    "api.mistral.ai": "mistral",
    "generativelanguage.googleapis.com": "gemini",
    "api.anthropic.com": "anthropic",
}
PORTS = {11434: "ollama", 1234: "lmstudio"}
LLAMACPP_FINGERPRINT = re.compile(r"b\d+-\w+")  # its build's number and commit


@lru_cache
def detect_provider(base_url: str) -> str:
    """Name the provider from a URL's host, or from a local server's usual port."""
    url = urlsplit(base_url)
    host = f".{url.hostname}"
    named = (provider for domain, provider in HOSTS.items() if host.endswith(f".{domain}"))
    return next(named, PORTS.get(url.port or 0, "generic"))


def is_llamacpp(reply: Json) -> bool:
    """Tell whether a reply is llama.cpp's. It has no usual address, but it names its build."""
    return bool(LLAMACPP_FINGERPRINT.fullmatch(str(reply.get("system_fingerprint"))))


@lru_cache(maxsize=1024)
def get_profile(provider: str, model: str) -> Profile:
    settings: Json = {}
    for pattern, values in (*FAMILIES, *PROVIDERS[provider]):
        if re.search(pattern, model, re.IGNORECASE):
            settings |= values
    return Profile(provider=provider, **settings)


def override_profile(profile: Profile, overrides: Json) -> Profile:
    """Return a copy with some fields changed, or raise a ValueError that names the wrong field."""
    names = [each.name for each in fields(profile) if each.name != "provider"]
    for name, value in overrides.items():
        if name not in names:
            raise ValueError(f"A profile has no field '{name}'. It has: {', '.join(names)}.")
        current = getattr(profile, name)
        _check_field(name, value, bool if current is None else type(current))  # None: not yet known
    return replace(profile, **overrides)


def _check_field(name: str, value: Any, kind: type) -> None:
    words = {str: "text", bool: "true or false", int: "a whole number", dict: "an object"}
    is_right_type = type(value) is kind
    if not is_right_type:
        raise ValueError(f"'{name}' must be {words.get(kind, 'a list of names')}.")
    choices = _list_choices(name)
    if choices and value not in choices:
        raise ValueError(f"'{name}' must be one of: {', '.join(choices)}.")
    if name == "call_id_pattern":
        try:
            re.compile(value)
        except re.error as error:
            raise ValueError(f"'{name}' must be a regular expression: {error}.") from None
    names = value.values() if name == "renamed" else value
    if (kind is list or name == "renamed") and not all(isinstance(n, str) for n in names):
        raise ValueError(f"'{name}' may hold only names.")
    if taken := {"model", "messages", "stream"} & set(_list_body_fields(name, value)):
        raise ValueError(f"'{name}' may not change '{min(taken)}', which Sotto itself sets.")


def _list_choices(name: str) -> list[str]:
    """Return the values that a profile's field can have, or none if it is free."""
    choices = {
        "strategy": [strategy for strategy, _ in list_model_strategies()],
        "replay": ["as_received", "reasoning_content", "reasoning", "parts", "none"],
        "api": list(UPSTREAM_DIALECTS),
        "auth": ["bearer", "azure", "anthropic"],
        "tools": ["native", "prompted"],
        "max_tokens_field": ["max_tokens", "max_completion_tokens"],
    }
    return choices.get(name, [])


def _list_body_fields(name: str, value: Any) -> list[str]:
    """Return the fields of a request's body that this part of a profile writes or removes."""
    if name in ("effort_field", "budget_field"):
        return [value.partition(".")[0]]
    if name == "renamed":
        return [*value, *value.values()]
    if name in ("on", "off", "prefill_fields", "refused", "refused_while_thinking"):
        return list(value)
    return []
