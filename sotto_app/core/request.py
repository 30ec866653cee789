"""Prepare one model call, and tell which refusals of it are about something that Sotto added."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sotto_app.core.actions import (
    CALL_IDS,
    CAP_NAME,
    HEADROOM,
    HOSTED_TOOLS,
    PREFILL,
    REPLAY,
    REQUIRED_CAP,
    SKILL_TOOLS,
    SYSTEM_ROLE,
    CallOptions,
    CallSpec,
)
from sotto_app.core.dialects.upstream import UPSTREAM_DIALECTS
from sotto_app.core.dialects.upstream.base import ModelInput, UpstreamDialect, UpstreamRequest
from sotto_app.core.errors import Problem
from sotto_app.core.messages import SIGNED_BLOCKS, Json, Message, merge_objects
from sotto_app.core.plan import Plan, Profile, Target, get_tool_name
from sotto_app.core.prompted_tools import list_just_answered, with_prompted_tools
from sotto_app.core.thinking import build_strategy
from sotto_app.core.transcript import acknowledge_results, build_transcript, replace_system_role

# These say what the answer must be like, so a call that only thinks or chooses goes without.
ANSWER_FIELDS = (
    *("stop", "response_format", "logprobs", "top_logprobs", "logit_bias", "prediction"),
    *("modalities", "audio", "functions", "function_call"),
    *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_choice"),
)
TOOL_FIELDS = ("tool_choice", "parallel_tool_calls")
CAP_FIELDS = ("max_tokens", "max_completion_tokens")

_COMPLAINTS = {
    CALL_IDS: r"(call|use)(s\S*)?[._ ]id\b.{0,200}(must be|too long|pattern|length)",
    CAP_NAME: r"use .?max_completion_tokens",
    HEADROOM: r"max_(\w+_)?tokens|context|output tokens",
    HOSTED_TOOLS: r"hosted tool|web.search|code.interpreter|image.generation",
    PREFILL: r"prefill|continue_final_message|(final|last) message",
    REPLAY: r"reasoning_(content|details)|messages\b.*\breasoning|signature|encrypted.content"
    r"|item\b.{0,200}(not found|without its required)",
    REQUIRED_CAP: (
        r"max_(\w+_)?tokens.{0,60}(too large|less than|at most)|range of .?max_(\w+_)?tokens"
    ),
    SKILL_TOOLS: (
        r"support.{0,20}\b(tools|tool.(use|call)|function.call)|enable-auto-tool-choice"
        r"|\b(tools|tool.use|(tool|function).call\w*)\b.{0,20}(not (support|enabl|allow)|unsupport)"
    ),
    SYSTEM_ROLE: (
        r"(system|developer) (role|message|instruction)s? (is |are )?not (support|allow|enabl)"
        r"|not support .?system\b"
    ),
    "stream_options": r"stream_options|include_usage",
}
# Some providers count the cap, not the tokens used, against a rate limit or the credit left.
_CAP_COUNTED = re.compile(
    r"too large|max_(\w+_)?tokens|can only afford|tokens per minute.*reduce", re.I
)
_OVERFLOW = re.compile(
    r"context.{0,12}(length|size|window|limit)|too long|too many (input )?tokens|reduce the length"
    r"|(prompt|input|token).{0,60}(exceed|longer than|larger than|too large)"
    r"|exceed.{0,40}token|max(imum)?.(prompt|model|input).len"
    r"|more than max tokens|maximum number of input tokens|range of input length",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """What to send, and what is left for Sotto to do with the reply."""

    spec: CallSpec
    target: Target
    options: CallOptions
    dialect: UpstreamDialect
    request: UpstreamRequest
    chat_body: Json  # the request before it was written in the dialect
    additions: tuple[str, ...]  # what Sotto added to the request, and can do without
    stops: tuple[str, ...]
    expects_json: bool
    has_prompted_tools: bool
    just_answered: tuple[Json, ...]  # prompted calls that would now only be repeats

    @property
    def is_switched_off(self) -> bool:
        """Tell whether the request turns the model's own reasoning off."""
        return bool(self.options.switches) and not self.options.reasons_natively

    @property
    def may_call_in_text(self) -> bool:
        """Tell whether the model is offered tools, whose calls its server may fail to parse."""
        is_offered = "tools" in self.chat_body and self.chat_body.get("tool_choice") != "none"
        return is_offered and self.spec.may_call_tools and not self.options.is_as_sent


def prepare_call(plan: Plan, call: CallSpec, target: Target) -> PreparedCall:
    profile = target.profile
    options = build_strategy(plan, target).call_options(plan, call, profile)
    answers = options.writes == "answer"
    switches = {name: value for name, value in options.switches.items() if name not in call.dropped}
    dialect = UPSTREAM_DIALECTS[profile.api]
    messages = build_transcript(plan, call, profile, options, dialect.restore)
    body = _build_body(plan, call, target, options, switches, messages)
    has_prompted_tools = profile.tools == "prompted" and bool(plan.tools)
    just_answered: tuple[Json, ...] = ()
    if has_prompted_tools:
        just_answered = list_just_answered(body)
        body = with_prompted_tools(body, plan, answers)
    if not profile.system_role or SYSTEM_ROLE in call.dropped:
        body["messages"] = replace_system_role(body["messages"])
    if not profile.takes_user_after_tool:
        body["messages"] = acknowledge_results(body["messages"])
    additions = (*_list_additions(plan, body, options), *switches)
    is_reasoning = options.reasons_natively or profile.always_reasons
    body = _fit_to_provider(body, profile, is_reasoning)
    return PreparedCall(
        call,
        target,
        options,
        dialect,
        dialect.build(ModelInput(body, is_reasoning, plan, call, options, profile)),
        body,
        additions=tuple(name for name in additions if name not in call.dropped),
        stops=_list_stops(plan) if answers and not options.is_as_sent else (),
        expects_json=answers and plan.wants_json,
        has_prompted_tools=has_prompted_tools and answers,
        just_answered=just_answered,
    )


def _build_body(
    plan: Plan,
    call: CallSpec,
    target: Target,
    options: CallOptions,
    switches: Json,
    messages: list[Message],
) -> Json:
    profile = target.profile
    body: Json = {"model": target.model, "messages": messages}
    body |= merge_objects(switches, _select_parameters(plan, options))
    body |= _build_tool_fields(plan, call, profile)
    if call.branch and type(body.get("seed")) is int:
        body["seed"] += call.branch  # With one seed, every sample or choice would be the same.
    if options.prefill:
        body["messages"] = [*messages, {"role": "assistant", "content": options.prefill}]
        body |= profile.prefill_fields
    if options.stops:
        body["stop"] = list(options.stops)
    if profile.takes_cache_key and plan.cache_key and "prompt_cache_key" not in call.dropped:
        body.setdefault("prompt_cache_key", plan.cache_key)
    # The model's own limit is then lower than the cap, so the cap holds without being sent.
    is_cap_too_high = REQUIRED_CAP in call.dropped and _is_required_cap(plan, options)
    if options.caps.sent and not is_cap_too_high:
        name = "max_completion_tokens" if CAP_NAME in call.dropped else profile.max_tokens_field
        body[name] = options.caps.sent
    if plan.is_live:
        body["stream"] = True
        if "stream_options" not in call.dropped:
            body["stream_options"] = {"include_usage": True}
    return body


def _is_required_cap(plan: Plan, options: CallOptions) -> bool:
    """Tell whether the cap is one that a Messages client chose for Claude, whatever the model."""
    return plan.native is not None and options.writes == "answer" and not options.caps.budget


def _select_parameters(plan: Plan, options: CallOptions) -> Json:
    """Return the client's parameters that go upstream as they are."""
    left_out = [*TOOL_FIELDS, *CAP_FIELDS]
    if options.thinks or plan.hides_reasoning:
        left_out.append("stop")  # It could end the thinking, so Sotto watches for it instead.
    if options.writes != "answer":
        left_out += ANSWER_FIELDS
    return {name: value for name, value in plan.parameters.items() if name not in left_out}


def _list_stops(plan: Plan) -> tuple[str, ...]:
    stop = plan.parameters.get("stop") or ()
    if isinstance(stop, str):
        return (stop,)
    return tuple(filter(None, stop))


def _build_tool_fields(plan: Plan, call: CallSpec, profile: Profile) -> Json:
    """List the tools even when none may be called, since they are part of the cached prefix."""
    if not plan.tools or SKILL_TOOLS in call.dropped:
        return {}
    fields = {name: plan.parameters[name] for name in TOOL_FIELDS if name in plan.parameters}
    if not call.may_call_tools:
        fields["tool_choice"] = "none"
    elif any(turn.calls for turn in call.turns) and _forces_server_tool(plan):
        del fields["tool_choice"]  # It has been obeyed; keeping it would forbid an answer.
    if fields.get("tool_choice") == "none" and (call.is_retry or "tool_choice" in profile.refused):
        return {}
    return {"tools": list(plan.tools), **fields}


def _forces_server_tool(plan: Plan) -> bool:
    choice = plan.parameters.get("tool_choice")
    if isinstance(choice, dict):
        return plan.get_server_tool(get_tool_name(choice)) is not None
    return choice == "required" and len(plan.server_tools) >= len(plan.tools)


def _fit_to_provider(body: Json, profile: Profile, is_reasoning: bool) -> Json:
    """Drop the fields that the provider refuses, and rename any that it names differently."""
    refused = profile.refused
    if is_reasoning:
        refused = refused + profile.refused_while_thinking
    if not (refused or profile.renamed):
        return body
    return {profile.renamed.get(k, k): v for k, v in body.items() if k not in refused}


def _list_additions(plan: Plan, body: Json, options: CallOptions) -> list[str]:
    if options.is_as_sent:  # Such a client repairs its own requests, by the wording of the error.
        return [REPLAY] if any(SIGNED_BLOCKS in message for message in body["messages"]) else []
    made = {
        CALL_IDS: plan.tools or len(body["messages"]) > 2,
        CAP_NAME: "max_tokens" in body,
        HEADROOM: options.caps.has_headroom,
        PREFILL: options.prefill,
        REPLAY: plan.tools or plan.earlier,
        HOSTED_TOOLS: plan.hosted and "tool_choice" not in plan.hosted,
        REQUIRED_CAP: _is_required_cap(plan, options),
        SKILL_TOOLS: "tools" in body and _has_only_skill_tools(plan),
        SYSTEM_ROLE: body["messages"][0]["role"] == "system",
        "stream_options": plan.is_live,
        "prompt_cache_key": "prompt_cache_key" in body.keys() - plan.parameters.keys(),
    }
    return [name for name, is_made in made.items() if is_made]


def _has_only_skill_tools(plan: Plan) -> bool:
    return not plan.client_tools and all(tool.is_from_skill for tool in plan.server_tools)


def find_refused_addition(additions: Sequence[str], problem: Problem) -> str | None:
    """Return the addition that a refusal is about, if it is about one."""
    if problem.status in (402, 413, 429):
        return HEADROOM if HEADROOM in additions and _CAP_COUNTED.search(problem.message) else None
    if problem.status == 404:  # Some providers refuse tools or earlier items with it.
        additions = [name for name in additions if name in (SKILL_TOOLS, REPLAY)]
    elif problem.status not in (400, 422):
        return None
    for name in additions:
        field = re.escape(name).replace("_", "[._]")  # Responses nests what chat joins.
        pattern = _COMPLAINTS.get(name) or rf"\b{field}\b|support thinking"
        if re.search(pattern, f"{problem.param} {problem.message}", re.I):
            return name
    return None


def is_context_overflow(problem: Problem) -> bool:
    """Tell whether a refusal says that the request outgrew the model's context."""
    complaint = f"{problem.code} {problem.message}"
    if problem.status in (500, 502, 503):  # A gateway may wrap the refusal in an error of its own.
        return bool(re.search(r"(maximum|available) context", complaint, re.IGNORECASE))
    return problem.status in (400, 413, 422) and bool(_OVERFLOW.search(complaint))
