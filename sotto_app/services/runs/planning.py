"""From a request to its plan: the route, the thinking, the skills, the tools and the history."""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from uuid import UUID

from django.conf import settings
from django.utils import timezone

from sotto_app.core import fields
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import NEVER_KEPT, WEB_SEARCH, Fingerprint, Json, find_listed_skills
from sotto_app.core.plan import (
    Limits,
    Plan,
    PlannedRun,
    RunRequest,
    SkillChoice,
    Target,
    ThinkingConfig,
    build_scope,
    get_tool_name,
)
from sotto_app.core.thinking import with_strategy
from sotto_app.core.transcript import choose_dropped_messages
from sotto_app.models.tools import READ_SKILL_FILE
from sotto_app.services.access.keys import Caller
from sotto_app.services.access.limits import check_limits, count_request
from sotto_app.services.platform import database
from sotto_app.services.routing.models import PublicModel, model_catalog
from sotto_app.services.skills.selection import select_skills
from sotto_app.services.tools.registry import (
    ToolOffer,
    inline_skill_files,
    is_local_only,
    offer_tools,
)
from sotto_app.services.traces import serialization
from sotto_app.services.traces.reading import Earlier, find_earlier, turn_cache


async def plan_run(
    request: RunRequest, caller: Caller, skills: SkillChoice | None = None
) -> PlannedRun:
    """Plan a run without storing it, or raise RequestError. A fork passes the skills it keeps."""
    run_id, created_at = new_run_id(), timezone.now()
    model = await (await model_catalog.get()).find_priced_model(request.model, caller)
    await check_limits(caller, (route.target for route in model.routes))
    thinking = _merge_thinking(request.thinking, model)
    judges = await _find_judges(thinking, caller)
    if request.is_side_call:
        skills = SkillChoice()
    if skills is None:
        skills = await select_skills(request.messages, request.skills, model, caller)
        skills = _drop_listed_skills(skills, request)
    offer = await _choose_server_tools(request, model, skills, caller)
    server_tools = offer.specs
    left_out = [f"{name} tool (not in the key's allowed_tools)" for name in offer.left_out]
    if skills.fired and not _can_read_skill_files(request, model):
        server_tools = tuple(tool for tool in server_tools if tool.name != READ_SKILL_FILE)
        skills = await inline_skill_files(skills)
    if request.choices > 1:
        left_out += [f"{t.name} tool (n is above 1)" for t in server_tools if t.is_from_skill]
        server_tools = tuple(tool for tool in server_tools if not tool.is_from_skill)
    _check_choices(request, thinking, bool(server_tools))
    scope = build_scope(caller.key_id, request.end_user)
    fingerprint = Fingerprint(scope, request.messages, request.details.get("opening"))
    earlier = Earlier()
    if fingerprint.replies:
        named = zip(reversed(fingerprint.replies), reversed(request.reply_runs), strict=False)
        links = {**request.reply_links, **{digest: id.hex for digest, id in named if id}}
        earlier = await database.in_thread(
            find_earlier, fingerprint, caller.team_id, run_id, links, cache=turn_cache
        )
    conversation = earlier.conversation or run_id
    cache_key = request.cache_key or request.parameters.get("prompt_cache_key")
    targets = model.order_targets(
        _digest_in_scope(scope, cache_key or request.session or conversation)
    )
    if any(target.profile.takes_cache_key for target in targets):
        cache_key = cache_key or _digest_in_scope(scope, request.session or fingerprint.opening)
    hosted, unhosted = _choose_hosted_tools(request.hosted, targets, caller)
    left_out += unhosted
    plan = Plan(
        request.model,
        targets,
        request.messages,
        thinking,
        parameters=request.parameters,
        choices=request.choices,
        streamed=request.streamed,
        hides_reasoning=caller.hide_reasoning,
        skills=skills,
        tools=(*request.tools, *(tool.as_openai_tool() for tool in server_tools)),
        server_tools=server_tools,
        limits=_build_limits(model),
        native=request.native,
        hosted=hosted,
        judges=judges,
        cache_key=str(cache_key or ""),
        earlier=earlier.turns,
    )
    details = request.details
    if request.native and request.native.dialect == targets[0].profile.api:
        # What chat format cannot hold still reaches this upstream, in the original.
        lost = [name for name in details.get("left_out", ()) if name in NEVER_KEPT]
        details = details | {"left_out": lost}
    if request.truncates:
        plan = _apply_truncation(plan, model)
        if count := len(plan.dropped_messages):
            left_out.append(f"the first {count:,} messages (truncation)")
    if left_out:
        details = details | {"left_out": [*details.get("left_out", ()), *left_out]}
    if caller.masks_text and caller.keeps_text:
        from sotto_app.services.traces.masking import mask_json

        # Masking remembers what it finds, so the trace writer, which all runs share, need not scan.
        await asyncio.to_thread(mask_json, request.messages)
    await count_request(caller)  # This is last, so that a refused request does not count.
    return PlannedRun(
        run_id,
        created_at,
        request.origin,
        with_strategy(plan),
        caller.key_id,
        conversation,
        fingerprint,
        request.end_user,
        request.metadata,
        details,
        loopback_only=is_local_only(),
        keeps_text=caller.keeps_text,
        is_masked=caller.masks_text,
        session=request.session,
        reply_links=earlier.links,
        team_id=caller.team_id,
        user_id=caller.user_id,
    )


def _digest_in_scope(scope: str, label: object) -> str:
    return serialization.digest(f"{scope} {label}".encode(errors="replace"))


def _drop_listed_skills(skills: SkillChoice, request: RunRequest) -> SkillChoice:
    """Leave out the skills that the agent has itself, unless the request names them."""
    if not (skills.fired or skills.near_misses):
        return skills
    listed = find_listed_skills(request.messages, request.tools)
    listed -= {name.partition("@")[0] for name in request.skills or ()}
    if not listed:
        return skills
    fired = tuple(skill for skill in skills.fired if skill.name not in listed)
    misses = tuple(miss for miss in skills.near_misses if miss.name not in listed)
    return replace(skills, fired=fired, near_misses=misses)


def _merge_thinking(asked: Json, model: PublicModel) -> ThinkingConfig:
    """Return the request's thinking settings, with the model's defaults that do not conflict."""
    defaults = dict(model.thinking)
    if "effort" in asked:
        defaults.pop("budget_tokens", None)
    if asked.get("enabled") or asked.keys() & {"effort", "budget_tokens", "mode"}:
        off = {"enabled": False, "mode": "off", "effort": "none"}
        defaults = {name: value for name, value in defaults.items() if off.get(name) != value}
    return ThinkingConfig(**defaults | asked)


async def _find_judges(thinking: ThinkingConfig, caller: Caller) -> tuple[Target, ...]:
    """Return the judge's targets. The key must be allowed that model, as if it called it itself."""
    if not thinking.judge_model or thinking.samples == 1:
        return ()
    judge = await (await model_catalog.get()).find_priced_model(thinking.judge_model, caller)
    targets = judge.order_targets()
    await check_limits(caller, targets)
    return targets


async def _choose_server_tools(
    request: RunRequest, model: PublicModel, skills: SkillChoice, caller: Caller
) -> ToolOffer:
    """Return the tools on offer, except any whose name one of the client's own tools has."""
    if request.is_side_call:
        return ToolOffer((), ())
    offer = await offer_tools(request.server_tools, model, skills, caller)
    taken = {get_tool_name(tool) for tool in request.tools}
    return replace(offer, specs=tuple(tool for tool in offer.specs if tool.name not in taken))


def _choose_hosted_tools(
    asked: Json, targets: Sequence[Target], caller: Caller
) -> tuple[Json, list[str]]:
    """Return the hosted tools to pass on, and a note for each that the first route goes without."""
    if not asked:
        return {}, []
    offers = [target.profile.offers_hosted_tools for target in targets]
    has_budget = caller.limits is not None and caller.limits.has_budget
    kept, left_out = [], []
    for tool in asked["tools"]:
        if not offers[0]:
            left_out.append(f"{tool['type']} tool")
        elif has_budget and not tool["type"].startswith(WEB_SEARCH):
            left_out.append(f"{tool['type']} tool (its fees would not count towards the budget)")
        else:
            kept.append(tool)
    if (choice := asked.get("tool_choice")) and (left_out or not all(offers)):
        raise fields.unsupported_tool(choice["type"])
    if not kept:
        return {}, left_out
    return asked | {"tools": kept}, left_out


def _apply_truncation(plan: Plan, model: PublicModel) -> Plan:
    """Leave `truncation: auto` to upstreams that have it, or else drop early turns here."""
    if all(target.profile.api == "responses" for target in plan.targets):
        return replace(plan, parameters=plan.parameters | {"truncation": "auto"})
    if not model.context_tokens:
        message = (
            f"'truncation' cannot be 'auto', since the context size of '{plan.model}' is unknown. "
            "Send 'disabled', or have an operator set the model's context_tokens."
        )
        raise RequestError(message, param="truncation", code="invalid_value")
    return replace(plan, dropped_messages=choose_dropped_messages(plan, model.context_tokens))


def _can_read_skill_files(request: RunRequest, model: PublicModel) -> bool:
    """Return whether the model is free to call the tool for files, on each of its routes."""
    if request.choices > 1:
        return False
    if model.skill_tools:
        return True
    choice = request.parameters.get("tool_choice")
    if choice == "none" or isinstance(choice, dict):
        return False
    return all(route.target.profile.tools == "native" for route in model.routes)


def _check_choices(request: RunRequest, thinking: ThinkingConfig, has_server_tools: bool) -> None:
    if request.choices > 1 and (has_server_tools or thinking.has_drafts):
        other = "server-side tools" if has_server_tools else "thinking.samples or revisions"
        raise RequestError(f"'n' above 1 cannot be combined with {other}.", param="n")


def _build_limits(model: PublicModel) -> Limits:
    # Even on a small context, one result leaves room for the rest of the conversation.
    characters = min(settings.SOTTO_TOOL_RESULT_CHARACTERS, model.context_tokens or float("inf"))
    return Limits(
        seconds=settings.SOTTO_MAX_RUN_SECONDS,
        tokens=settings.SOTTO_MAX_RUN_TOKENS,
        context_tokens=model.context_tokens,
        result_characters=int(characters),
        stop_repeats=True,
    )


def new_run_id() -> UUID:
    """Return a version 7 UUID. Ids that rise with time keep inserts at the end of each index."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 10**6)
    moment = milliseconds << 16 | 7 << 12 | nanoseconds * 4096 // 10**6
    return UUID(int=moment << 64 | 2 << 62 | int.from_bytes(os.urandom(8)) >> 2)
