"""The stored form of plans, messages, steps and outcomes. No other module knows their keys.

A plan is stored in three parts: its messages as a chain, what many runs share as a `Setup`, and
the little that is a run's own with the run.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache
from hashlib import sha256
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection
from django.http import Http404

from sotto_app.core import codec
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Fingerprint, Json, Message, Native
from sotto_app.core.outcome import ChoiceRecord, Outcome
from sotto_app.core.plan import (
    Limits,
    NearMiss,
    Plan,
    PlannedRun,
    Prices,
    Profile,
    RecordedResult,
    SkillChoice,
    SkillUse,
    Target,
    ThinkingConfig,
    ToolSpec,
    build_scope,
)
from sotto_app.core.prompts import Prompts
from sotto_app.core.steps import STEP_TYPES, ModelCallStep, Step, ToolStep, Usage
from sotto_app.models import Run, Setup, StoredMessage, StoredStep
from sotto_app.models.fields import UnreadableSecret, decrypt_secret, encrypt_secret
from sotto_app.models.runs import PLAN_VERSION

T = TypeVar("T")

_SHARED_NATIVE = ("system", "tools", "output_config")  # large, and alike from turn to turn

_CHAIN = """
    WITH RECURSIVE chain(id, parent_id, depth) AS (
        SELECT id, parent_id, 0 FROM sotto_app_message WHERE id = %s
        UNION ALL
        SELECT message.id, message.parent_id, chain.depth + 1
        FROM sotto_app_message message JOIN chain ON message.id = chain.parent_id
    )
    SELECT {} FROM chain JOIN sotto_app_message message ON message.id = chain.id
"""


class RunDeleted(RequestError, Http404):
    """A run, or its text, was deleted between two of the queries that read it.

    The `/v1` handler, the management API and the admin all answer this with 404.
    """

    def __init__(self, run_id: UUID) -> None:
        super().__init__(f"There is no run {run_id}.", 404)


def digest(*parts: bytes) -> str:
    hashed = sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:32]


def write_shared_plan(plan: Plan) -> Json:
    shared: Json = {
        "targets": plan.targets,
        "prompts": plan.prompts,
        "limits": plan.limits,
        "tools": plan.tools,
        "server_tools": plan.server_tools,
        "response_format": plan.parameters.get("response_format"),
        "skill_texts": [skill.text for skill in plan.skills.fired],
    }
    if plan.hosted:
        shared["hosted"] = plan.hosted
    if plan.judges:
        shared["judges"] = plan.judges
    if plan.native:
        shared["native"] = {k: v for k, v in plan.native.body.items() if k in _SHARED_NATIVE}
    return shared


def write_own_plan(plan: Plan) -> Json:
    described = ("name", "version", "reason", "score", "message_index")
    own: Json = {
        "version": PLAN_VERSION,
        "thinking": plan.thinking,
        "parameters": {
            name: None if name == "response_format" else value
            for name, value in plan.parameters.items()
        },
        "choices": plan.choices,
        "streamed": plan.streamed,
        "hides_reasoning": plan.hides_reasoning,
        "skills": [{name: getattr(s, name) for name in described} for s in plan.skills.fired],
        "near_misses": plan.skills.near_misses,
        **({"skill_warning": plan.skills.warning} if plan.skills.warning else {}),
        "recorded": plan.recorded,
    }
    if plan.is_unattended:
        own["is_unattended"] = True
    if plan.cache_key:
        own["cache_key"] = plan.cache_key
    if plan.native:
        body = {k: None if k in _SHARED_NATIVE else v for k, v in plan.native.body.items()}
        own["native"] = Native(plan.native.dialect, body, plan.native.headers)
    if dropped := plan.dropped_messages:
        own["dropped_messages"] = [dropped.start, dropped.stop]
    return own


def write_step_body(step: Step) -> Json:
    body: Json = {"text": step.text}
    if isinstance(step, ToolStep):
        body |= {"name": step.name, "call_id": step.call_id}
    body["data"] = write_step_data(step)
    return {name: value for name, value in body.items() if value}


def write_step_data(step: Step) -> Json:
    """Return the fields that are particular to the step's type, unless they have their defaults."""
    data = {}
    for name, key, default in _list_data_fields(step.type):
        if (value := getattr(step, name)) != default:
            data[key] = value
    if isinstance(step, ModelCallStep):
        usage = step.usage
        data["usage"] = [usage.prompt, usage.completion, usage.reasoning, usage.cached]
        if usage.cache_write:
            data["usage"].append(usage.cache_write)
    if step.copied:
        data["copied"] = True
    return data


@cache
def _list_data_fields(step_type: str) -> list[tuple[str, str, object]]:
    """Return the name, the stored key and the default of each field that goes in `data`."""
    shared = {field.name for field in fields(ToolStep)}
    found: list[tuple[str, str, object]] = []
    for field in fields(STEP_TYPES[step_type]):
        if field.name not in shared:
            key = "field" if field.name == "addition" else field.name
            default = field.default if field.default_factory is MISSING else field.default_factory()
            found.append((field.name, key, default))
    return found


def build_step(step_type: str, branch: int, body: Json) -> Step:
    data = body.get("data", {})
    values = {name: data[key] for name, key, _ in _list_data_fields(step_type) if key in data}
    if "usage" in values:
        values["usage"] = Usage(*values["usage"])
    step_class = STEP_TYPES[step_type]
    if issubclass(step_class, ToolStep):
        values |= {"name": body.get("name", ""), "call_id": body.get("call_id", "")}
    return step_class(branch=branch, text=body.get("text", ""), copied="copied" in data, **values)


def write_step_list(steps: Sequence[Step]) -> list[Json]:
    return [{"type": step.type, "branch": step.branch, **write_step_body(step)} for step in steps]


def read_step_list(stored: Sequence[Json]) -> list[Step]:
    return [build_step(step["type"], step["branch"], step) for step in stored]


def read_step(row: StoredStep) -> Step:
    return build_step(row.type, row.branch, unseal(row.sealed_body) or row.body)


def write_outcome(outcome: Outcome) -> Json:
    return {"choices": outcome.records}


def read_outcome(stored: Json) -> list[ChoiceRecord]:
    return [_build(ChoiceRecord, choice) for choice in stored["choices"]]


def seal(value: object) -> str:
    return encrypt_secret(codec.dumps(value).decode())


def unseal(sealed: str | None) -> Any:
    """Return what was sealed, or None if nothing was or no `SECRET_KEY` opens it."""
    if sealed:
        with suppress(UnreadableSecret):
            return codec.loads(decrypt_secret(sealed))
    return None


def seal_plan(run: PlannedRun) -> str:
    shared = write_shared_plan(run.plan) | {"messages": run.plan.messages}
    return seal([shared, write_own_plan(run.plan), run.details])


def build_message_chain(run: PlannedRun) -> list[tuple[str, str | None, bytes]]:
    """Return each message's id, its parent's id and its JSON."""
    chain: list[tuple[str, str | None, bytes]] = []
    scope = build_scope(run.key_id, run.end_user).encode(errors="surrogatepass")
    parent = None
    for message in run.plan.messages:
        body = codec.dumps(message)
        chain.append((digest(parent.encode() if parent else scope, body), parent, body))
        parent = chain[-1][0]
    return chain


def load_messages(run: Run) -> list[Message]:
    if not run.last_message_id or (run.is_masked and "messages" in load_shared_plan(run)):
        return list(load_shared_plan(run).get("messages", ()))
    query = _CHAIN.format("message.*") + "ORDER BY chain.depth DESC"
    messages = [row.body for row in StoredMessage.objects.raw(query, [run.last_message_id])]
    if not messages:
        raise RunDeleted(run.id)
    return messages


def measure_messages(last_message_id: str | None) -> int:
    """Return the bytes of a stored history without loading it."""
    is_postgres = connection.vendor == "postgresql"
    size = "OCTET_LENGTH(body)" if is_postgres else "LENGTH(CAST(body AS BLOB))"
    with connection.cursor() as cursor:
        cursor.execute(_CHAIN.format(f"SUM({size})"), [last_message_id])
        return int(cursor.fetchone()[0] or 0)


def load_steps(run: Run) -> list[Step]:
    steps = [read_step(row) for row in run.steps.all()]
    if not steps and (run.outcome or run.status == Run.Status.AWAITING_APPROVAL):
        raise RunDeleted(run.id)
    return steps


def load_shared_plan(run: Run) -> Json:
    """Return the run's set-up. If it is sealed, give this instance of the run its text back."""
    try:
        setup = run.setup
    except Setup.DoesNotExist:
        raise RunDeleted(run.id) from None
    if setup is None:
        return {}
    if opened := unseal(setup.sealed_plan):
        setup.body, run.plan, run.details = opened
        setup.sealed_plan = None
    return dict(setup.body)


def load_plan_without_history(run: Run) -> Plan:
    """Return the plan without its messages, which saves their query."""
    shared, own = load_shared_plan(run), run.plan
    parameters = dict(own["parameters"])
    if "response_format" in parameters:
        parameters["response_format"] = shared["response_format"]
    native = None
    if stored := own.get("native"):
        native = Native(stored["dialect"], stored["body"] | shared["native"], stored["headers"])
    texts = zip(own["skills"], shared["skill_texts"], strict=True)
    return Plan(
        run.model,
        tuple(map(_read_target, shared["targets"])),
        (),
        _build(ThinkingConfig, own["thinking"]),
        run.strategy,
        parameters,
        own["choices"],
        own["streamed"],
        own.get("hides_reasoning", False),
        SkillChoice(
            tuple(_build(SkillUse, skill | {"text": text}) for skill, text in texts),
            tuple(_build(NearMiss, miss) for miss in own["near_misses"]),
            own.get("skill_warning", ""),
        ),
        tuple(shared["tools"]),
        tuple(_build(ToolSpec, tool) for tool in shared["server_tools"]),
        _build(Limits, shared["limits"]),
        _build(Prompts, shared["prompts"]),
        recorded=tuple(_build(RecordedResult, result) for result in own["recorded"]),
        is_unattended=own.get("is_unattended", False),
        native=native,
        hosted=shared.get("hosted", {}),
        judges=tuple(map(_read_target, shared.get("judges", ()))),
        cache_key=own.get("cache_key", ""),
        dropped_messages=range(*own.get("dropped_messages", [0])),
    )


def build_fingerprint(run: Run, messages: list[Message]) -> Fingerprint:
    return Fingerprint(build_scope(run.key_id, run.end_user), messages, run.details.get("opening"))


def _read_target(stored: Json) -> Target:
    prices = _read_prices(stored["prices"]) if stored["prices"] else None
    profile = _build(Profile, stored["profile"])
    return Target(stored["upstream"], stored["model"], profile, prices, stored.get("upstream_id"))


def _build(kind: type[T], stored: Json) -> T:
    """Build a dataclass, leaving out the fields that only a newer version of Sotto knows."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in stored.items() if name in known})


def _read_prices(stored: Json) -> Prices:
    return _build(
        Prices, stored | {"variants": tuple(map(_read_prices, stored.get("variants", ())))}
    )
