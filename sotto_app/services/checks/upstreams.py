"""Whether each upstream answers and takes its key, found out without spending a token."""

from dataclasses import replace

from sotto_app.core.errors import Problem
from sotto_app.core.plan import Target
from sotto_app.core.providers import profile_for
from sotto_app.models import Model, Upstream
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.services.checks.findings import Finding
from sotto_app.services.gateway import upstreams
from sotto_app.services.gateway.routing import DEFAULT_UPSTREAM, Catalog, catalog, default_target

WAIT_SECONDS = 10


def check_upstreams() -> list[Finding]:
    known = catalog.now()
    findings = [
        Finding("fault", f"Upstream {name}", reason, "Edit it in the admin, under Upstreams.")
        for name, reason in known.unusable.items()
    ]
    if not known.endpoints and not findings:
        fix = "Set UPSTREAM_BASE_URL and UPSTREAM_API_KEY, or add an upstream in the admin."
        findings = [Finding("warning", "Upstreams", "None is set, so only 'demo' answers.", fix)]
    targets = {
        upstream.name: Target(upstream.name, "none", profile_for(upstream.provider_in_force, ""))
        for upstream in Upstream.objects.filter(name__in=known.endpoints)
    }
    if DEFAULT_UPSTREAM in known.endpoints:
        targets[DEFAULT_UPSTREAM] = default_target("none")
    answers = upstreams.wait_for_all(_check(known, target) for target in targets.values())
    return findings + answers + _unserved_models(known)


def _unserved_models(known: Catalog) -> list[Finding]:
    enabled = Model.objects.filter(enabled=True).values_list("name", flat=True)
    unserved = [model for name in enabled if (model := known.models.get(name)) and not model.ways]
    fix = "Edit it in the admin, under Models, or disable it."
    return [
        Finding(
            "fault", f"Model {model.name}", model.fault or "No enabled upstream serves it.", fix
        )
        for model in unserved
    ]


async def _check(known: Catalog, target: Target) -> Finding:
    subject = f"Upstream {target.upstream}"
    endpoint = replace(known.endpoints[target.upstream], timeout=WAIT_SECONDS)
    listing = await upstreams.list_models(endpoint, target)
    if not isinstance(listing, Problem):
        return _from_listing(subject, known, target, listing)
    problem = listing
    if problem.code not in ("upstream_unreachable", "upstream_timeout"):
        # Some list no models, or not to this key. A refusal of an empty chat shows as much.
        empty = {"model": "none", "messages": []}
        reply = await upstreams.ask(endpoint, target, "/chat/completions", empty)
        if not isinstance(reply, Problem) or _is_about_request(reply):
            return Finding("ok", subject, "It answers, but does not list its models.")
        problem = reply
    detail, fix = _detail(problem), _fix(problem, endpoint)
    return Finding("warning" if problem.status == 429 else "fault", subject, detail, fix)


def _is_about_request(problem: Problem) -> bool:
    no_such_model = problem.code in ("model_not_found", "DeploymentNotFound")
    return no_such_model or problem.status in (400, 422)


def _from_listing(subject: str, known: Catalog, target: Target, ids: list[str]) -> Finding:
    listed = {*ids, *(id.removeprefix("models/").removesuffix(":latest") for id in ids)}
    routes = (way.target for model in known.models.values() for way in model.ways)
    absent = {each.model for each in routes if each.upstream == target.upstream} - listed
    if ids and absent and target.profile.auth != "azure":  # Azure does not list deployments.
        detail = f"It answers, but does not list {', '.join(sorted(absent))}."
        fix = "Check the name in the model's route. `sotto doctor MODEL` tries it for real."
        return Finding("warning", subject, detail, fix)
    return Finding("ok", subject, f"It answers, and lists {len(ids)} model{'s' * (len(ids) != 1)}.")


def _detail(problem: Problem) -> str:
    if problem.code == "upstream_key_refused":
        return "It refuses Sotto's API key for it."
    if (problem.code or "").startswith("upstream_"):
        return problem.message
    return f"It answers with HTTP {problem.status}: {problem.message[:300]}"


def _fix(problem: Problem, endpoint: Endpoint) -> str:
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
