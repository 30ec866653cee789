"""From a request to its plan: the route, the thinking, the skills, the tools and the history."""

from django.conf import settings
from django.utils import timezone

from sotto_app.core.equipment import SkillChoice, ToolSpec
from sotto_app.core.errors import RequestError
from sotto_app.core.history import Fingerprint
from sotto_app.core.messages import Json
from sotto_app.core.plan import Limits, Plan, tool_name
from sotto_app.core.thinking import ThinkingConfig
from sotto_app.services import database
from sotto_app.services.gateway.admission import admit
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import PublicModel, catalog
from sotto_app.services.runs.planned import PlannedRun, RunRequest, new_run_id, scope_of
from sotto_app.services.runs.storage.earlier import Earlier, find_earlier
from sotto_app.services.skills.selection import select_skills
from sotto_app.services.tools.offer import offer_tools


async def plan_run(
    request: RunRequest, caller: Caller, skills: SkillChoice | None = None
) -> PlannedRun:
    """Raises RequestError. Nothing is stored yet. A fork passes the `skills` that it keeps."""
    run_id, created_at = new_run_id(), timezone.now()
    model = (await catalog.get()).model(request.model, caller)
    await admit(caller)
    thinking = _thinking(request.thinking, model)
    skills = skills or await select_skills(request.messages, request.skills, model, caller)
    server_tools = await _server_tools(request, model, skills, caller)
    _check_choices(request, thinking, bool(server_tools))
    scope = scope_of(caller.key_id, request.end_user)
    fingerprint = Fingerprint(scope, request.messages, request.details.get("opening"))
    earlier = Earlier()
    if fingerprint.replies:
        earlier = await database.in_thread(find_earlier, fingerprint, run_id)
    plan = Plan(
        request.model,
        model.targets(),
        request.messages,
        thinking,
        parameters=request.parameters,
        choices=request.choices,
        streamed=request.streamed,
        skills=skills,
        tools=(*request.tools, *(tool.as_openai_tool() for tool in server_tools)),
        server_tools=server_tools,
        limits=_limits(model),
        earlier=earlier.turns,
    )
    return PlannedRun(
        run_id,
        created_at,
        request.origin,
        plan.settled(),
        caller.key_id,
        earlier.conversation or run_id,
        fingerprint,
        request.end_user,
        request.metadata,
        request.details,
        keeps_text=caller.keeps_text,
    )


def _thinking(asked: Json, model: PublicModel) -> ThinkingConfig:
    """The model's defaults, less those that would overrule what the request asks for."""
    defaults = dict(model.thinking)
    if "effort" in asked:
        defaults.pop("budget_tokens", None)
    if asked.get("enabled") or asked.keys() & {"effort", "budget_tokens", "mode"}:
        off = {"enabled": False, "mode": "off", "effort": "none"}
        defaults = {name: value for name, value in defaults.items() if off.get(name) != value}
    return ThinkingConfig(**defaults | asked)


async def _server_tools(
    request: RunRequest, model: PublicModel, skills: SkillChoice, caller: Caller
) -> tuple[ToolSpec, ...]:
    """Where the client has a tool of the same name, its own is the one that it expects."""
    offered = await offer_tools(request.server_tools, model, skills, caller)
    taken = {tool_name(tool) for tool in request.tools}
    return tuple(tool for tool in offered if tool.name not in taken)


def _check_choices(request: RunRequest, thinking: ThinkingConfig, has_server_tools: bool) -> None:
    if request.choices > 1 and (has_server_tools or thinking.samples > 1):
        other = "server-side tools" if has_server_tools else "thinking.samples"
        raise RequestError(f"'n' above 1 cannot be combined with {other}.", param="n")


def _limits(model: PublicModel) -> Limits:
    # Even on a small context, one result leaves room for the rest of the conversation.
    characters = min(settings.SOTTO_TOOL_RESULT_CHARACTERS, model.context_tokens or float("inf"))
    return Limits(
        seconds=settings.SOTTO_MAX_RUN_SECONDS,
        tokens=settings.SOTTO_MAX_RUN_TOKENS,
        context_tokens=model.context_tokens,
        result_characters=int(characters),
        stop_repeats=True,
    )
