"""The request for one model call: its parameters, in the words of the target's provider."""

from dataclasses import dataclass

from sotto_app.core.actions import Ask
from sotto_app.core.messages import REASONING_ITEMS, Json
from sotto_app.core.outgoing.caps import Caps, caps_for
from sotto_app.core.outgoing.prompted_tools import just_answered, with_prompted_tools
from sotto_app.core.outgoing.refusals import CAP_NAME, HEADROOM, REPLAY, SYSTEM_ROLE
from sotto_app.core.outgoing.responses_api import as_responses_body
from sotto_app.core.outgoing.transcript import transcript, without_system_role
from sotto_app.core.plan import Plan, Target, tool_name
from sotto_app.core.profiles import Profile
from sotto_app.core.thinking import NATIVE, wants_json

# These say what the answer must be like, so a call that only thinks or chooses goes without.
ANSWER_FIELDS = (
    *("stop", "response_format", "logprobs", "top_logprobs", "logit_bias", "prediction"),
    *("modalities", "audio", "functions", "function_call"),
    *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_choice"),
)
TOOL_FIELDS = ("tool_choice", "parallel_tool_calls")
CAP_FIELDS = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True, slots=True)
class UpstreamRequest:
    """What to send, and what is left for Sotto to do with the reply."""

    path: str
    body: Json
    strategy: str
    added: tuple[str, ...] = ()  # Sotto's own additions, which it can do without
    stops: tuple[str, ...] = ()
    answer_tokens: int | None = None
    expects_json: bool = False
    prompted_tools: bool = False
    just_answered: tuple[Json, ...] = ()  # prompted calls that would now only be repeats

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))


def request_for(plan: Plan, ask: Ask, target: Target) -> UpstreamRequest:
    profile, strategy = target.profile, plan.strategy_for(target)
    answers = ask.purpose in ("reply", "answer")
    natively = _reasons_natively(plan, ask, profile, strategy)
    thinks = natively or (strategy == "prompted" and ask.purpose != "choose")
    # A model with no off switch reasons whatever it is asked.
    unbidden = profile.strategy in NATIVE and not profile.off and strategy != "off"
    caps = caps_for(plan, ask, profile, thinks or unbidden)
    switches = _switches(plan, profile, natively, strategy, caps)
    switches = {name: value for name, value in switches.items() if name not in ask.dropped}

    body: Json = {"model": target.model, "messages": transcript(plan, ask, profile, strategy)}
    body |= _merged(switches, _parameters(plan, answers, local_stop=thinks or unbidden))
    body |= _tools(plan, ask, profile)
    if ask.branch and type(body.get("seed")) is int:
        body["seed"] += ask.branch  # With one seed, every sample or choice would be the same.
    if caps.sent:
        name = "max_completion_tokens" if CAP_NAME in ask.dropped else profile.max_tokens_field
        body[name] = caps.sent
    if plan.is_live:
        body["stream"] = True
        if "stream_options" not in ask.dropped:
            body["stream_options"] = {"include_usage": True}
    prompted_tools = profile.tools == "prompted" and bool(plan.tools)
    answered = just_answered(body) if prompted_tools else ()
    if prompted_tools:
        body = with_prompted_tools(body, plan, answers)
    if not profile.system_role or SYSTEM_ROLE in ask.dropped:
        body["messages"] = without_system_role(body["messages"])
    added = (*_additions(plan, body, caps), *switches)
    reasoning = natively or (profile.strategy in NATIVE and not profile.off)
    path, body = _in_dialect(body, profile, reasoning)
    return UpstreamRequest(
        path,
        body,
        strategy,
        tuple(name for name in added if name not in ask.dropped),
        stops=_stops(plan) if answers else (),
        answer_tokens=caps.answer,
        expects_json=answers and wants_json(plan.parameters),
        prompted_tools=prompted_tools and answers,
        just_answered=answered,
    )


def _additions(plan: Plan, body: Json, caps: Caps) -> list[str]:
    made = {
        CAP_NAME: "max_tokens" in body,
        HEADROOM: caps.has_headroom,
        REPLAY: plan.tools or plan.earlier,
        SYSTEM_ROLE: body["messages"][0]["role"] == "system",
        "stream_options": plan.is_live,
    }
    return [name for name, is_made in made.items() if is_made]


def _reasons_natively(plan: Plan, ask: Ask, profile: Profile, strategy: str) -> bool:
    if ask.purpose == "think":
        return profile.strategy == "visible_native" or plan.thinking.mode == "native"
    return ask.purpose == "reply" and strategy in NATIVE and not ask.again


def _switches(plan: Plan, profile: Profile, natively: bool, strategy: str, caps: Caps) -> Json:
    """What turns the provider's own reasoning on or off, and says how much of it to do."""
    if not natively:
        return profile.off if strategy == "off" or profile.strategy in NATIVE else {}
    effort = plan.thinking.resolved_effort()
    path, amount = profile.effort_field, profile.efforts.get(effort, effort)
    if caps.budget and profile.budget_field and strategy != "staged":
        path, amount = profile.budget_field, max(caps.budget, profile.min_budget)
    if type(amount) is int and caps.sent and amount >= caps.sent and strategy != "staged":
        amount = max(caps.sent // 2, profile.min_budget)  # or it leaves no room for the answer
    return _merged(profile.on, _at(path, amount)) if path else profile.on


def _at(path: str, value: object) -> Json:
    name, _, rest = path.partition(".")
    return {name: _at(rest, value) if rest else value}


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    for name in first.keys() & second.keys():
        if isinstance(first[name], dict) and isinstance(second[name], dict):
            merged[name] = _merged(first[name], second[name])
    return merged


def _parameters(plan: Plan, answers: bool, local_stop: bool) -> Json:
    """A stop sequence could end the thinking, so Sotto watches for it when the model thinks."""
    left_out = (*TOOL_FIELDS, *CAP_FIELDS, *(["stop"] if local_stop else []))
    if not answers:
        left_out += ANSWER_FIELDS
    return {name: value for name, value in plan.parameters.items() if name not in left_out}


def _stops(plan: Plan) -> tuple[str, ...]:
    stop = plan.parameters.get("stop") or ()
    return (stop,) if isinstance(stop, str) else tuple(filter(None, stop))


def _tools(plan: Plan, ask: Ask, profile: Profile) -> Json:
    """Tools stay listed when none may be called, since they are part of the cached prefix."""
    if not plan.tools:
        return {}
    fields = {name: plan.parameters[name] for name in TOOL_FIELDS if name in plan.parameters}
    if not ask.may_call_tools:
        fields["tool_choice"] = "none"
    elif any(turn.calls for turn in ask.turns) and _forces_server_tool(plan):
        del fields["tool_choice"]  # It has been obeyed; keeping it would forbid an answer.
    if fields.get("tool_choice") == "none" and (ask.again or "tool_choice" in profile.refused):
        return {}
    return {"tools": list(plan.tools), **fields}


def _forces_server_tool(plan: Plan) -> bool:
    choice = plan.parameters.get("tool_choice")
    if isinstance(choice, dict):
        return plan.server_tool(tool_name(choice)) is not None
    return choice == "required" and len(plan.server_tools) >= len(plan.tools)


def _in_dialect(body: Json, profile: Profile, reasoning: bool) -> tuple[str, Json]:
    refused = profile.refused + profile.refused_while_thinking if reasoning else profile.refused
    if refused or profile.renamed:
        body = {profile.renamed.get(k, k): v for k, v in body.items() if k not in refused}
    with_tools = profile.api == "responses_with_tools" and reasoning and "tools" in body
    if profile.api == "responses" or with_tools:
        return "/responses", as_responses_body(body, reasoning)
    if profile.api != "chat":
        body["messages"] = [
            {name: m[name] for name in m if name != REASONING_ITEMS} if REASONING_ITEMS in m else m
            for m in body["messages"]
        ]
    return "/chat/completions", body
