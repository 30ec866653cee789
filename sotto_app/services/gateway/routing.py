"""From the model name in a request to the upstreams that can serve it."""

import random
from dataclasses import dataclass, field, replace

from django.conf import settings
from django.core.exceptions import ValidationError

from sotto_app.core.errors import RequestError, UpstreamError
from sotto_app.core.messages import Json
from sotto_app.core.plan import Prices, Target
from sotto_app.core.profiles import Profile
from sotto_app.core.providers import profile_for, provider_of
from sotto_app.core.thinking import read_thinking
from sotto_app.models import Model, Upstream
from sotto_app.models.fields import UnreadableSecret, unseal
from sotto_app.models.validators import faults_in
from sotto_app.runtime import demo
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.services.cache import Cached
from sotto_app.services.gateway.keys import Caller

DEFAULT_UPSTREAM = "(default)"  # No upstream in the admin can have this name.


@dataclass(frozen=True, slots=True)
class Way:
    target: Target
    weight: int = 1
    fallback: int = 0


@dataclass(frozen=True, slots=True)
class PublicModel:
    name: str
    ways: tuple[Way, ...]
    thinking: Json = field(default_factory=dict)
    context_tokens: int | None = None
    skills: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    skill_tools: bool = False
    fault: str = ""  # why its settings cannot be used

    def targets(self) -> tuple[Target, ...]:
        """By fallback order, and within one at random: first in proportion to its weight."""
        ways = sorted(self.ways, key=lambda way: (way.fallback, random.expovariate(way.weight)))
        return tuple(way.target for way in ways)


@dataclass(frozen=True, slots=True)
class Catalog:
    models: dict[str, PublicModel]  # A disabled one has no ways.
    endpoints: dict[str, Endpoint]
    unusable: dict[str, str]  # upstreams, with the reason

    def model(self, name: str, caller: Caller) -> PublicModel:
        if not caller.may_use_model(name):
            message = f"This API key may not use the model '{name}'."
            raise RequestError(message, 403, param="model", code="model_not_allowed")
        model = self.models.get(name) or PublicModel(name, _default_ways(name))
        if model.ways:
            return model
        if model.fault:
            message = f"The model '{name}' is set up wrongly. {model.fault}"
            raise UpstreamError(message, 503, param="model", code="model_unusable")
        if name in self.models:
            message = f"The model '{name}' is disabled, or has no upstream that is enabled."
        else:
            message = (
                f"There is no upstream to serve '{name}'. Set UPSTREAM_BASE_URL and "
                "UPSTREAM_API_KEY, or add the model in the admin. To look around, ask for 'demo'."
            )
        raise RequestError(message, 404, param="model", code="model_not_found")

    def endpoint(self, target: Target) -> Endpoint:
        """Looked up for each call, since a run's plan holds no secret and may outlive a key."""
        if endpoint := self.endpoints.get(target.upstream):
            return endpoint
        reason = self.unusable.get(target.upstream, "It has been removed or disabled.")
        message = f"The upstream '{target.upstream}' cannot be used. {reason}"
        raise UpstreamError(message, 502, code="upstream_unusable")


def default_target(model: str) -> Target:
    provider = settings.UPSTREAM_PROVIDER or provider_of(settings.UPSTREAM_BASE_URL)
    return Target(DEFAULT_UPSTREAM, model, profile_for(provider, model))


def _default_ways(name: str) -> tuple[Way, ...]:
    return (Way(default_target(name)),) if settings.UPSTREAM_BASE_URL else ()


def _load() -> Catalog:
    endpoints, unusable = {}, {}
    for upstream in Upstream.objects.filter(enabled=True):
        try:
            endpoints[upstream.name] = _endpoint(upstream)
        except UnreadableSecret as error:
            unusable[upstream.name] = str(error)
        except ValidationError as error:
            unusable[upstream.name] = faults_in(error)
    models = {}
    if url := settings.UPSTREAM_BASE_URL:
        key, timeout = settings.UPSTREAM_API_KEY, settings.UPSTREAM_TIMEOUT_SECONDS
        endpoints[DEFAULT_UPSTREAM] = Endpoint(DEFAULT_UPSTREAM, url, key, timeout)
    else:
        models[demo.NAME] = PublicModel(demo.NAME, (Way(demo.TARGET),))
    for model in Model.objects.prefetch_related("routes__upstream", "skills", "tools"):
        models[model.name] = public_model(model)
    return Catalog(models, endpoints, unusable)


catalog = Cached(_load, "models", "skills", "tools")


def _endpoint(upstream: Upstream) -> Endpoint:
    upstream.clean_fields()
    key, timeout = unseal(upstream.sealed_api_key), upstream.timeout_seconds
    return Endpoint(upstream.name, upstream.base_url, key, timeout, upstream.retries)


def public_model(model: Model) -> PublicModel:
    """A row that was written by hand, or under other settings, fails only its own requests."""
    try:
        model.clean_fields()
    except ValidationError as error:
        return PublicModel(model.name, (), fault=faults_in(error))
    ways = _ways(model) if model.enabled else ()
    return PublicModel(
        model.name,
        tuple(replace(way, target=_tuned(way.target, model)) for way in ways),
        read_thinking(model.thinking or {}, settings.SOTTO_MAX_TOOL_ROUNDS),
        model.context_tokens,
        tuple(skill.name for skill in model.skills.all()),
        tuple(tool.name for tool in model.tools.all()),
        model.skill_tools,
    )


def _ways(model: Model) -> tuple[Way, ...]:
    routes, ways = model.routes.all(), []
    for route in routes:
        upstream, name = route.upstream, route.upstream_model or model.name
        if upstream.enabled:
            target = Target(upstream.name, name, _profile(upstream, name))
            ways.append(Way(target, max(route.weight, 1), route.fallback))
    return tuple(ways) if routes else _default_ways(model.name)


def _profile(upstream: Upstream, model: str) -> Profile:
    try:
        return profile_for(upstream.provider_in_force, model)
    except (KeyError, ValueError):  # It is among the unusable, and each attempt will say why.
        return Profile()


def _tuned(target: Target, model: Model) -> Target:
    overrides = (model.profile or {}) | ({"strategy": model.strategy} if model.strategy else {})
    return replace(target, profile=target.profile.overridden(overrides), prices=_prices(model))


def _prices(model: Model) -> Prices | None:
    if model.input_price is None and model.output_price is None:
        return None
    read, cached = model.input_price or 0, model.cached_input_price
    return Prices(read, model.output_price or 0, read if cached is None else cached)
