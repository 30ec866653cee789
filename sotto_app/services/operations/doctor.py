"""The checks of `sotto doctor`. None of them spends a token."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from django.conf import settings
from django.core.management import call_command
from django.db import Error, connection
from django.db.migrations.recorder import MigrationRecorder
from django.template.defaultfilters import pluralize

from sotto_app.core.errors import Problem, UpstreamError
from sotto_app.core.plan import Target
from sotto_app.core.providers import get_profile
from sotto_app.models import ApiKey, Model, Run, Upstream
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.services.access.keys import Caller, has_budget
from sotto_app.services.platform.database import has_pending_migrations
from sotto_app.services.platform.process import check_broker
from sotto_app.services.routing import upstreams
from sotto_app.services.routing.models import (
    DEFAULT_UPSTREAM,
    ModelCatalog,
    build_default_target,
    find_prices,
    model_catalog,
)
from sotto_app.services.skills.trials import get_matcher_status
from sotto_app.services.tools.registration import check_tools
from sotto_app.services.tools.scripts import are_scripts_in_use, explain_no_sandbox
from sotto_app.services.worker import heartbeat


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault makes requests fail. With a warning Sotto works, but not as well as it could."""

    level: Literal["ok", "warning", "fault"]
    subject: str
    detail: str
    fix: str = ""


MIN_FREE_MB = 200
MAX_QUEUE_SECONDS = 300
MAX_LISTED_MODELS = 20
MATCHER_SECONDS = 60
UPSTREAM_SECONDS = 10


def check_installation() -> Iterator[Finding]:
    """Yield each finding as soon as it is known. Most checks need the database."""
    yield (database := check_database())
    yield _check_disk()
    yield _check_broker()
    if database.level != "fault":
        yield _check_workers()
        yield from check_upstreams()
        yield _check_prices()
        yield from _check_tools()
        yield _check_sandbox()
        yield _check_matcher()


def check_database() -> Finding:
    """Check the database. Set up an empty one, but never migrate one that holds data."""
    try:
        if not MigrationRecorder(connection).applied_migrations():
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        elif has_pending_migrations():
            detail = "Its tables are those of an earlier version."
            return Finding("fault", "Database", detail, "Back it up, and run `sotto migrate`.")
    except Error as error:
        fix = "Start the server, and check DATABASE_URL's host, name and password."
        if connection.vendor == "sqlite":
            fix = f"Check that {connection.settings_dict['NAME']} is writable, or restore a backup."
        return Finding("fault", "Database", str(error).partition("\n")[0], fix)
    return Finding("ok", "Database", f"{connection.display_name} answers, and is up to date.")


def _check_disk() -> Finding:
    free = shutil.disk_usage(settings.SOTTO_DATA_DIR).free // 2**20
    detail = f"{free:,} MB are free in {settings.SOTTO_DATA_DIR}."
    if free >= MIN_FREE_MB:
        return Finding("ok", "Disk", detail)
    return Finding("warning", "Disk", detail, "Free some space; `sotto runs prune` may help.")


def _check_broker() -> Finding:
    if problem := check_broker():
        fix = "Start Redis, or correct REDIS_URL." if settings.REDIS_URL else "Make it writable."
        return Finding("fault", "Broker", problem, fix)
    kind = "Redis answers." if settings.REDIS_URL else "Files in SOTTO_DATA_DIR, for one machine."
    return Finding("ok", "Broker", kind)


def _check_workers() -> Finding:
    status = heartbeat.read_status()
    start = "Run `sotto worker`, or `sotto serve` without --no-worker."
    if not status.workers and status.queued:
        return Finding("fault", "Workers", f"None is running. Runs queued: {status.queued}.", start)
    if not status.workers:
        return Finding("warning", "Workers", "None is running: background runs would wait.", start)
    detail = f"{status.workers} alive, with {status.running} running and {status.queued} queued."
    if status.longest_wait_seconds > MAX_QUEUE_SECONDS:
        return Finding("warning", "Workers", detail, "Start more with `sotto worker`.")
    return Finding("ok", "Workers", detail)


def _check_tools() -> list[Finding]:
    fix = "Start its server or correct its settings. Or turn it off in the admin."
    findings = []
    for check in check_tools():
        if check.ok:
            findings.append(Finding("ok", check.subject, check.detail))
        else:
            findings.append(Finding("fault", check.subject, check.detail, fix))
    return findings or [Finding("ok", "Tools", "No server-side tool is set up.")]


def _check_sandbox() -> Finding:
    if not (problem := explain_no_sandbox()):
        return Finding("ok", "Scripts", "The sandbox for skills' scripts works.")
    if are_scripts_in_use():
        return Finding("fault", "Scripts", problem, "Do that, and restart Sotto.")
    return Finding("ok", "Scripts", f"No skill has them enabled. {problem}")


def _check_matcher() -> Finding:
    status = get_matcher_status(MATCHER_SECONDS)
    if status.is_degraded:
        fix = "Let this machine fetch the model, or set SOTTO_EMBEDDING_MODEL to a folder or `off`."
        return Finding("warning", "Matcher", status.message, fix)
    return Finding("ok", "Matcher", status.message)


def check_upstreams() -> list[Finding]:
    catalog = model_catalog.now()
    findings = [
        Finding("fault", f"Upstream {name}", reason, "Edit it in the admin, under Upstreams.")
        for name, reason in catalog.unusable.items()
    ]
    if not catalog.endpoints and not findings:
        fix = "Set UPSTREAM_BASE_URL and UPSTREAM_API_KEY, or add an upstream in the admin."
        findings = [Finding("warning", "Upstreams", "None is set, so only 'demo' answers.", fix)]
    targets = {
        upstream.name: Target(upstream.name, "none", get_profile(upstream.provider_in_force, ""))
        for upstream in Upstream.objects.filter(name__in=catalog.endpoints)
    }
    if DEFAULT_UPSTREAM in catalog.endpoints:
        targets[DEFAULT_UPSTREAM] = build_default_target("none")
    answers = upstreams.wait_for_all(
        _check_upstream(catalog, target) for target in targets.values()
    )
    return findings + answers + _find_unserved_models(catalog)


def _find_unserved_models(catalog: ModelCatalog) -> list[Finding]:
    enabled = Model.objects.filter(enabled=True).values_list("name", flat=True)
    unserved = [
        model for name in enabled if (model := catalog.models.get(name)) and not model.routes
    ]
    fix = "Edit it in the admin, under Models, or disable it."
    return [
        Finding(
            "fault", f"Model {model.name}", model.fault or "No enabled upstream serves it.", fix
        )
        for model in unserved
    ]


def _check_prices() -> Finding:
    """Name the models that a key with a budget would be refused."""
    catalog = model_catalog.now()
    keys = ApiKey.objects.filter(revoked_at=None).select_related("team")
    callers = [Caller.from_key(key) for key in keys if has_budget(key)]
    unpriced = catalog.list_unpriced_models()
    if callers and DEFAULT_UPSTREAM in catalog.endpoints:
        unpriced += _list_unpriced_defaults(catalog)
    if not unpriced:
        return Finding("ok", "Prices", "No budget depends on a missing price.")
    refused = [name for name in unpriced if any(each.may_use_model(name) for each in callers)]
    names = refused or unpriced
    listed = ", ".join(names[:MAX_LISTED_MODELS])
    if len(names) > MAX_LISTED_MODELS:
        listed += f" and {len(names) - MAX_LISTED_MODELS} more"
    if not refused:
        return Finding("ok", "Prices", f"No price is known for {listed}. No budget depends on it.")
    fix = "Set its prices in the admin, under Models. Enter 0 for a free model."
    return Finding("warning", "Prices", f"Keys with a budget are refused {listed}: no price.", fix)


def _list_unpriced_defaults(catalog: ModelCatalog) -> list[str]:
    """Return the unpriced names that the default upstream lists, or has lately served."""
    [listed] = upstreams.wait_for_all([upstreams.list_model_names(Caller())])
    used = Run.objects.filter(status=Run.Status.COMPLETED).values_list("model", flat=True)[:1000]
    url = catalog.endpoints[DEFAULT_UPSTREAM].base_url
    names = sorted({*listed, *used} - catalog.models.keys())
    return [name for name in names if not find_prices(build_default_target(name), url, {})]


async def _check_upstream(catalog: ModelCatalog, target: Target) -> Finding:
    subject = f"Upstream {target.upstream}"
    endpoint = replace(catalog.endpoints[target.upstream], timeout=UPSTREAM_SECONDS)
    try:
        names = await upstreams.list_models(endpoint, target)
        return _check_listing(subject, catalog, target, names)
    except UpstreamError as error:
        problem: Problem | None = error.problem
    if problem and problem.code not in ("upstream_unreachable", "upstream_timeout"):
        problem = await _send_empty_chat(endpoint, target)
    if problem is None:
        return Finding("ok", subject, "It answers, but does not list its models.")
    detail, fix = _describe_problem(problem), _suggest_fix(problem, endpoint)
    return Finding("warning" if problem.status == 429 else "fault", subject, detail, fix)


async def _send_empty_chat(endpoint: Endpoint, target: Target) -> Problem | None:
    """Return the upstream's fault, if any. Some list no models, but refusing a chat shows life."""
    try:
        await upstreams.fetch_reply(
            endpoint, target, "/chat/completions", {"model": "none", "messages": []}
        )
    except UpstreamError as error:
        no_such_model = error.problem.code in ("model_not_found", "DeploymentNotFound")
        if not no_such_model and error.problem.status not in (400, 422):
            return error.problem
    return None


def _check_listing(subject: str, catalog: ModelCatalog, target: Target, ids: list[str]) -> Finding:
    listed = {*ids, *(id.removeprefix("models/").removesuffix(":latest") for id in ids)}
    targets = (route.target for model in catalog.models.values() for route in model.routes)
    absent = {each.model for each in targets if each.upstream == target.upstream} - listed
    if ids and absent and target.profile.auth != "azure":  # Azure does not list deployments.
        detail = f"It answers, but does not list {', '.join(sorted(absent))}."
        fix = "Check the name in the model's route. `sotto doctor MODEL` tries it for real."
        return Finding("warning", subject, detail, fix)
    return Finding("ok", subject, f"It answers, and lists {len(ids)} model{pluralize(len(ids))}.")


def _describe_problem(problem: Problem) -> str:
    if problem.code == "upstream_key_refused":
        return "It refuses Sotto's API key for it."
    if (problem.code or "").startswith("upstream_"):
        return problem.message
    return f"It answers with HTTP {problem.status}: {problem.message[:300]}"


def _suggest_fix(problem: Problem, endpoint: Endpoint) -> str:
    is_default = endpoint.name == DEFAULT_UPSTREAM
    url = "UPSTREAM_BASE_URL" if is_default else "its base URL in the admin"
    if problem.code == "upstream_key_refused":
        return (
            f"Put a valid key in {'UPSTREAM_API_KEY' if is_default else 'its page in the admin'}."
        )
    if problem.status in (404, 405) or problem.code == "upstream_broken":
        return f"Check {url}. Most end in /v1."
    if problem.status in (402, 429):
        return "Check the account's balance and limits at the provider."
    return f"See that the server is running and can be reached from here, and check {url}."
