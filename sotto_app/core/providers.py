"""Each provider's rules, as data.

A provider is a list of (pattern, fields). Every entry whose pattern is found in the model's name
applies, in order, so the general come first and the exceptions after.
"""

import re
from functools import lru_cache
from urllib.parse import urlsplit

from sotto_app.core.messages import Json
from sotto_app.core.profiles import Profile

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
CAN_REASON = rf"{ALWAYS_REASONS}|qwen3(?!.*(coder|instruct))|glm-(4\.[5-9]|[5-9])"

OPENAI_REASONERS: Rules = [
    (
        r"(^|/)(o[1-9]|gpt-[5-9](?!.*chat))",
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
    (r"(^|/)gpt-5(?!\.|.*chat)", {"efforts": {"xhigh": "high", "max": "high"}}),
    (r"(^|/)gpt-5\.\d(?!.*(chat|pro|codex))", EFFORT_OFF),
    (r"(^|/)gpt-(5\.[2-9]|[6-9])", {"efforts": {"minimal": "low", "max": "xhigh"}}),
    (r"(^|/)gpt-(5\.[6-9]|[6-9])", {"efforts": {"minimal": "low"}}),
]

OPENAI: Rules = [
    (ANY, {"late_instructions": True, "opaque_fields": [], "replay": "none"}),
    *OPENAI_REASONERS,
    (r"^gpt-[5-9]", {"max_tokens_field": "max_completion_tokens"}),
    (r"^gpt-(5\.[4-9]|[6-9])(?!.*chat)", {"api": "responses_with_tools"}),
    (r"^(o[1-9]|gpt-[5-9]).*-(pro|codex)", {"api": "responses"}),
]

PROVIDERS: dict[str, Rules] = {
    "generic": [
        (ALWAYS_REASONS, VISIBLE),
        (r"gpt-oss", {**EFFORT, "efforts": THREE_EFFORTS}),
        *OPENAI_REASONERS,
    ],
    "openai": OPENAI,
    "azure": [*OPENAI, (ANY, {"auth": "azure"})],
    "vllm": [
        (
            ANY,
            {
                **EFFORT,
                "on": {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
                "off": {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
                "budget_field": "thinking_token_budget",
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
        (r"gpt-oss", {**EFFORT, "efforts": THREE_EFFORTS, "on": {"include_reasoning": True}}),
    ],
    "openrouter": [
        (
            ANY,
            {
                "effort_field": "reasoning.effort",
                "efforts": {"max": "xhigh"},
                "off": {"reasoning": {"enabled": False}},
                "thinks_with_json": True,
                "replay": "reasoning",
            },
        ),
        (rf"{CAN_REASON}|grok-[4-9]|deepseek-v[4-9]", VISIBLE),
        (r"(^|/)(o[1-9]|gpt-[5-9])", {"strategy": "hidden_native"}),
        (
            r"claude-(3[.-]7|[a-z]+-[4-9]|[4-9])|gemini-(2\.5|[3-9])",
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
                    *("logprobs", "top_logprobs", "logit_bias", "verbosity"),
                    "prompt_cache_retention",
                ],
                "renamed": {"seed": "random_seed"},
            },
        ),
        (r"magistral", VISIBLE),
        (
            r"mistral-(small|medium)-(latest|2[6-9]|3-5)",
            {**VISIBLE, **EFFORT_OFF, "on": {"reasoning_effort": "high"}},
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
        (r"gemini-(1|2\.0)|gemma", {"strategy": "prompted", "unsigned_call": {}}),
        (r"gemma-[1-3]", {"system_role": False}),
    ],
    "anthropic": [
        (
            ANY,
            {
                "strategy": "hidden_native",
                "on": {"thinking": {"type": "enabled"}},
                "off": {"thinking": {"type": "disabled"}},
                "effort_field": "thinking.budget_tokens",
                "efforts": {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
                | dict.fromkeys(("xhigh", "max"), 30000),
                "budget_field": "thinking.budget_tokens",
                "min_budget": 1024,
                "thinks_with_json": True,
                "thinks_with_forced_call": False,
                "replay": "none",
                "opaque_fields": [],
                "refused": ["response_format"],
                "refused_while_thinking": ["temperature", "top_p", "top_k"],
            },
        ),
        (r"claude-3(?![.-]7)", {"strategy": "prompted", "off": {}}),
        (
            r"claude-[a-z]+-(4[.-][7-9]\b|[5-9])",
            {"on": {"thinking": {"type": "adaptive"}}, "effort_field": "", "budget_field": ""},
        ),
    ],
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


def provider_of(base_url: str) -> str:
    """The provider that a URL's host, or a local server's usual port, gives away."""
    url = urlsplit(base_url)
    host = f".{url.hostname}"
    named = (provider for domain, provider in HOSTS.items() if host.endswith(f".{domain}"))
    return next(named, PORTS.get(url.port or 0, "generic"))


@lru_cache(maxsize=1024)
def profile_for(provider: str, model: str) -> Profile:
    settings: Json = {}
    for pattern, fields in PROVIDERS[provider]:
        if re.search(pattern, model, re.IGNORECASE):
            settings |= fields
    return Profile(provider=provider, **settings)
