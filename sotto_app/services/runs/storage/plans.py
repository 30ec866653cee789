"""A plan's stored form, and reading a stored run back.

Messages go in a chain, and what many runs share goes in a `Setup`, so that only the little that
is a run's own is stored with it.
"""

from dataclasses import replace
from hashlib import sha256
from uuid import UUID

from sotto_app.core.equipment import NearMiss, SkillChoice, SkillUse, ToolSpec
from sotto_app.core.history import Fingerprint
from sotto_app.core.messages import Json, Message
from sotto_app.core.plan import Limits, Plan, Prices, RecordedResult, Target
from sotto_app.core.profiles import Profile
from sotto_app.core.prompts import Prompts
from sotto_app.core.steps import Step
from sotto_app.core.thinking import ThinkingConfig
from sotto_app.models import Run, StoredMessage
from sotto_app.runtime import codec
from sotto_app.services.runs.planned import PlannedRun, scope_of
from sotto_app.services.runs.storage.earlier import Earlier, find_earlier

_CHAIN = """
    WITH RECURSIVE chain(id, parent_id, depth) AS (
        SELECT id, parent_id, 0 FROM sotto_app_message WHERE id = %s
        UNION ALL
        SELECT message.id, message.parent_id, chain.depth + 1
        FROM sotto_app_message message JOIN chain ON message.id = chain.parent_id
    )
    SELECT message.* FROM chain JOIN sotto_app_message message ON message.id = chain.id
    ORDER BY chain.depth DESC
"""


def digest(*parts: bytes) -> str:
    hashed = sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:32]


def shared_part(plan: Plan) -> Json:
    return {
        "targets": plan.targets,
        "prompts": plan.prompts,
        "limits": plan.limits,
        "tools": plan.tools,
        "server_tools": plan.server_tools,
        "response_format": plan.parameters.get("response_format"),
        "skill_texts": [skill.text for skill in plan.skills.fired],
    }


def own_part(plan: Plan) -> Json:
    described = ("name", "version", "reason", "score", "message_index")
    return {
        "thinking": plan.thinking,
        "parameters": {
            name: None if name == "response_format" else value
            for name, value in plan.parameters.items()
        },
        "choices": plan.choices,
        "streamed": plan.streamed,
        "skills": [{name: getattr(s, name) for name in described} for s in plan.skills.fired],
        "near_misses": plan.skills.near_misses,
        "recorded": plan.recorded,
    }


def step_body(step: Step) -> Json:
    body = {"text": step.text, "name": step.name, "call_id": step.call_id, "data": step.data}
    return {name: value for name, value in body.items() if value}


def salt_of(run: PlannedRun) -> bytes:
    """Text that is to be erased when its run ends is shared with no other run."""
    return run.id.bytes if run.plan.messages and not run.keeps_text else b""


def message_chain(run: PlannedRun) -> list[tuple[str, str | None, bytes]]:
    """Each message's id, its parent's id and its JSON."""
    chain: list[tuple[str, str | None, bytes]] = []
    scope = scope_of(run.key_id, run.end_user).encode(errors="surrogatepass") + salt_of(run)
    parent = None
    for message in run.plan.messages:
        body = codec.dumps(message)
        chain.append((digest(parent.encode() if parent else scope, body), parent, body))
        parent = chain[-1][0]
    return chain


def messages_of(run: Run) -> list[Message]:
    return [row.body for row in StoredMessage.objects.raw(_CHAIN, [run.last_message_id])]


def steps_of(run: Run) -> list[Step]:
    return [row.as_step() for row in run.steps.all()]


def bare_plan(run: Run) -> Plan:
    """The plan without its history, which is enough to `decide` and costs no query for it."""
    shared, own = run.setup.body if run.setup else {}, run.plan
    parameters = dict(own["parameters"])
    if "response_format" in parameters:
        parameters["response_format"] = shared["response_format"]
    texts = zip(own["skills"], shared["skill_texts"], strict=True)
    return Plan(
        run.model,
        tuple(map(_target, shared["targets"])),
        (),
        ThinkingConfig(**own["thinking"]),
        run.strategy,
        parameters,
        own["choices"],
        own["streamed"],
        SkillChoice(
            tuple(SkillUse(text=text, **skill) for skill, text in texts),
            tuple(NearMiss(**miss) for miss in own["near_misses"]),
        ),
        tuple(shared["tools"]),
        tuple(ToolSpec(**tool) for tool in shared["server_tools"]),
        Limits(**shared["limits"]),
        Prompts(**shared["prompts"]),
        recorded=tuple(RecordedResult(**result) for result in own["recorded"]),
    )


def fingerprint_of(run: Run, messages: list[Message]) -> Fingerprint:
    return Fingerprint(scope_of(run.key_id, run.end_user), messages, run.details.get("opening"))


def load_run(run: Run) -> PlannedRun:
    """The run as it was planned, so that it can be resumed, forked or shown."""
    messages = messages_of(run)
    fingerprint = fingerprint_of(run, messages)
    plan = replace(bare_plan(run), messages=messages, earlier=_earlier(run, messages).turns)
    return PlannedRun(
        run.id,
        run.created_at,
        run.origin,
        plan,
        run.key_id,
        run.conversation,
        fingerprint,
        run.end_user,
        run.metadata,
        run.details,
        run.loopback_only,
        run.keeps_text,
    )


def history_source(run: Run) -> Json:
    """Whose earlier runs stand behind this one's history. A fork reads it as its parent did."""
    own = {"key": run.key_id, "end_user": run.end_user, "before": str(run.id)}
    return dict(run.details.get("history", own | {"opening": run.details.get("opening")}))


def _earlier(run: Run, messages: list[Message]) -> Earlier:
    source = history_source(run)
    scope = scope_of(source["key"], source["end_user"])
    fingerprint = Fingerprint(scope, messages, source.get("opening"))
    return find_earlier(fingerprint, UUID(source["before"]))


def _target(stored: Json) -> Target:
    prices = Prices(**stored["prices"]) if stored["prices"] else None
    return Target(stored["upstream"], stored["model"], Profile(**stored["profile"]), prices)
