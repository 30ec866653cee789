"""From the model name in a request to the upstreams that can serve it, and their prices."""

import asyncio
import random
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from time import time
from typing import TYPE_CHECKING

from django.conf import settings
from django.core.exceptions import ValidationError

from sotto_app.core.errors import RequestError, UpstreamError
from sotto_app.core.messages import Json
from sotto_app.core.plan import Prices, Profile, Target
from sotto_app.core.providers import detect_provider, get_profile, override_profile
from sotto_app.core.thinking import read_thinking
from sotto_app.models import Model, Upstream
from sotto_app.models.fields import UnreadableSecret, decrypt_secret, describe_validation_error
from sotto_app.runtime import demo
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.runtime.loop import ModelTraits
from sotto_app.services.access.keys import Caller
from sotto_app.services.platform.cache import Cached

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import TieredPrices

DEFAULT_UPSTREAM = "(default)"  # No upstream in the admin can have this name.

# The price table's names for Sotto's providers and prices. It knows other sellers by their URL.
TABLE_PROVIDERS = {
    "anthropic": "anthropic",
    "azure": "azure",
    "deepseek": "deepseek",
    "gemini": "google",
    "groq": "groq",
    "mistral": "mistral",
    "openai": "openai",
    "openrouter": "openrouter",
}
TABLE_PRICES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}
PRICE_PERIOD_SECONDS = 15 * 60  # Some prices change with the date or the time of day.


@dataclass(frozen=True, slots=True)
class WeightedTarget:
    target: Target
    weight: int = 1
    fallback: int = 0


@dataclass(frozen=True, slots=True)
class PublicModel:
    name: str
    routes: tuple[WeightedTarget, ...]
    thinking: Json = field(default_factory=dict)
    context_tokens: int | None = None
    skills: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    skill_tools: bool = False
    typed_prices: dict[str, float] = field(default_factory=dict)
    fault: str = ""  # why its settings cannot be used
    skill_matching: bool = True

    def order_targets(self, conversation: str | None = None) -> tuple[Target, ...]:
        """Return the targets by fallback order, and within one order at random by weight.

        A conversation gets the same order each time, and so stays where its prompt is cached.
        """
        routes = list(self.routes)
        if len(routes) > 1:
            chance = random.Random(conversation)
            routes.sort(key=lambda route: (route.fallback, chance.expovariate(route.weight)))
        return tuple(route.target for route in routes)


@dataclass(frozen=True, slots=True)
class ModelCatalog:
    models: dict[str, PublicModel]  # A disabled one has no routes.
    endpoints: dict[str, Endpoint]
    unusable: dict[str, str]  # upstreams, with the reason
    upstream_names: dict[int | None, str] = field(default_factory=dict)  # by id
    traits: ModelTraits = field(default_factory=ModelTraits)  # forgotten when the set-up changes

    def get_model(self, name: str, caller: Caller) -> PublicModel:
        if not caller.may_use_model(name):
            message = f"This API key may not use the model '{name}'."
            raise RequestError(message, 403, param="model", code="model_not_allowed")
        model = self.models.get(name) or PublicModel(name, _build_default_routes(name))
        if model.routes:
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

    def add_prices(self, model: PublicModel) -> PublicModel:
        """Return the model with prices on its targets. This may block to load the price table."""
        routes = []
        for route in model.routes:
            target = route.target
            prices = find_prices(target, self._get_url(target), model.typed_prices)
            if prices is not target.prices:
                route = replace(route, target=replace(target, prices=prices))
            routes.append(route)
        if routes == list(model.routes):
            return model
        return replace(model, routes=tuple(routes))

    async def find_priced_model(self, name: str, caller: Caller) -> PublicModel:
        """Return a model with its prices, without blocking the event loop."""
        model = self.get_model(name, caller)
        if not _load_price_table.cache_info().currsize:
            targets = (route.target for route in model.routes)
            if any(_needs_table(each, self._get_url(each), model.typed_prices) for each in targets):
                await asyncio.to_thread(_load_price_table)
        return self.add_prices(model)

    def list_unpriced_models(self) -> list[str]:
        """Return the admin's models that a key with a budget would be refused."""
        return sorted(
            name
            for name, model in self.models.items()
            if any(route.target.prices is None for route in self.add_prices(model).routes)
        )

    def _get_url(self, target: Target) -> str:
        endpoint = self.find_endpoint(target)
        return endpoint.base_url if endpoint else ""

    def find_endpoint(self, target: Target) -> Endpoint | None:
        return self.endpoints.get(self.upstream_names.get(target.upstream_id, target.upstream))

    def get_endpoint(self, target: Target) -> Endpoint:
        """Return a target's URL and key. A plan holds no secret, and may outlive a key."""
        if endpoint := self.find_endpoint(target):
            return endpoint
        reason = self.unusable.get(target.upstream, "It has been removed or disabled.")
        message = f"The upstream '{target.upstream}' cannot be used. {reason}"
        raise UpstreamError(message, 502, code="upstream_unusable")


def build_default_target(model: str) -> Target:
    provider = settings.UPSTREAM_PROVIDER or detect_provider(settings.UPSTREAM_BASE_URL)
    return Target(DEFAULT_UPSTREAM, model, get_profile(provider, model))


def _build_default_routes(name: str) -> tuple[WeightedTarget, ...]:
    if not settings.UPSTREAM_BASE_URL:
        return ()
    return (WeightedTarget(build_default_target(name)),)


def _load_catalog() -> ModelCatalog:
    endpoints, unusable = {}, {}
    for upstream in Upstream.objects.filter(enabled=True):
        try:
            endpoints[upstream.name] = _build_endpoint(upstream)
        except UnreadableSecret as error:
            unusable[upstream.name] = str(error)
        except ValidationError as error:
            unusable[upstream.name] = describe_validation_error(error)
    models = {}
    if url := settings.UPSTREAM_BASE_URL:
        key, timeout = settings.UPSTREAM_API_KEY, settings.UPSTREAM_TIMEOUT_SECONDS
        endpoints[DEFAULT_UPSTREAM] = Endpoint(DEFAULT_UPSTREAM, url, key, timeout)
    else:
        models[demo.NAME] = PublicModel(demo.NAME, (WeightedTarget(demo.TARGET),))
    for model in Model.objects.prefetch_related("routes__upstream", "skills", "tools"):
        models[model.name] = load_public_model(model)
    return ModelCatalog(
        models, endpoints, unusable, dict(Upstream.objects.values_list("pk", "name"))
    )


model_catalog = Cached(_load_catalog, "models", "skills", "tools")


def _build_endpoint(upstream: Upstream) -> Endpoint:
    upstream.clean_fields()
    key, timeout = decrypt_secret(upstream.sealed_api_key), upstream.timeout_seconds
    return Endpoint(upstream.name, upstream.base_url, key, timeout, upstream.retries)


def load_public_model(model: Model) -> PublicModel:
    """Read a model's row. An invalid row fails only that model's requests."""
    try:
        model.clean_fields()
    except ValidationError as error:
        return PublicModel(model.name, (), fault=describe_validation_error(error))
    routes = _build_routes(model) if model.enabled else ()
    return PublicModel(
        model.name,
        tuple(
            replace(route, target=_apply_model_settings(route.target, model)) for route in routes
        ),
        read_thinking(model.thinking or {}, settings.SOTTO_MAX_TOOL_ROUNDS),
        model.context_tokens,
        tuple(skill.name for skill in model.skills.all()),
        tuple(tool.name for tool in model.tools.all()),
        model.skill_tools,
        _read_typed_prices(model),
        skill_matching=model.skill_matching,
    )


def _build_routes(model: Model) -> tuple[WeightedTarget, ...]:
    if not model.routes.all():
        return _build_default_routes(model.name)
    routes = []
    for route in model.routes.all():
        upstream, name = route.upstream, route.upstream_model or model.name
        if upstream.enabled:
            target = Target(
                upstream.name, name, _get_route_profile(upstream, name), None, upstream.pk
            )
            routes.append(WeightedTarget(target, max(route.weight, 1), route.fallback))
    return tuple(routes)


def _get_route_profile(upstream: Upstream, model: str) -> Profile:
    try:
        return get_profile(upstream.provider_in_force, model)
    except (KeyError, ValueError):  # It is among the unusable, and each attempt will say why.
        return Profile()


def _apply_model_settings(target: Target, model: Model) -> Target:
    overrides = dict(model.profile or {})
    if model.strategy:
        overrides["strategy"] = model.strategy
    return replace(target, profile=override_profile(target.profile, overrides))


def _read_typed_prices(model: Model) -> dict[str, float]:
    typed = {name: getattr(model, f"{name}_price") for name in TABLE_PRICES}
    return {name: price for name, price in typed.items() if price is not None}


def find_prices(target: Target, base_url: str, typed: dict[str, float]) -> Prices | None:
    """Return a target's prices: those typed for its model, and for the rest those in the table."""
    listed = None
    if _needs_table(target, base_url, typed):
        period = int(time() // PRICE_PERIOD_SECONDS)
        listed = _look_up_prices(target.profile.provider, base_url, target.model, period)
    if listed and typed:
        variants = tuple(replace(variant, **typed) for variant in listed.variants)  # type: ignore[arg-type]
        return replace(listed, variants=variants, **typed)  # type: ignore[arg-type]
    if "input" in typed or "output" in typed:
        return _make_prices(typed)
    return listed or target.prices


def _needs_table(target: Target, base_url: str, typed: dict[str, float]) -> bool:
    if "input" in typed and "output" in typed:
        return False
    provider = target.profile.provider
    return provider in TABLE_PROVIDERS or (provider == "generic" and base_url.startswith("https:"))


def _make_prices(rates: dict[str, float], service_tier: str = "", above_tokens: int = 0) -> Prices:
    read = rates.get("input", 0)
    cached, write = rates.get("cached_input", read), rates.get("cache_write")
    return Prices(read, rates.get("output", 0), cached, write, service_tier, above_tokens)


@cache
def _load_price_table() -> "DataSnapshot":
    from genai_prices.data_snapshot import get_snapshot  # It takes most of a second, and 20 MB.

    return get_snapshot()


@lru_cache(maxsize=1024)
def _look_up_prices(provider: str, base_url: str, name: str, period: int) -> Prices | None:
    """Copy a model's rates from the table, for each of its service tiers and prompt sizes."""
    table = _load_price_table()
    try:
        # Never by the model's name alone, or a local copy would get its maker's price.
        seller = table.find_provider(None, TABLE_PROVIDERS.get(provider), base_url)
    except LookupError:
        return None
    if not (model := seller.find_model(name, all_providers=table.providers)):
        return None
    moment = datetime.fromtimestamp(period * PRICE_PERIOD_SECONDS, UTC)
    standard = model.get_prices(moment)
    if standard.input_mtok is None and str(standard):  # It is not sold by the token.
        return None
    tiers = {variant.when.get("service_tier", "") for variant in model.price_variants or ()}
    found = []
    for tier in sorted({"", *tiers}):
        listed = model.get_prices(moment, {"service_tier": tier})
        rates = {
            ours: rate
            for ours, key in TABLE_PRICES.items()
            if (rate := getattr(listed, key)) is not None
        }
        sizes = {step.start for rate in rates.values() for step in getattr(rate, "tiers", ())}
        for size in sorted({0, *sizes}):
            found.append(
                _make_prices({n: _pick_rate(r, size) for n, r in rates.items()}, tier, size)
            )
    return replace(found[0], variants=tuple(found[1:]))


def _pick_rate(rate: "Decimal | TieredPrices", above_tokens: int) -> float:
    """Return the rate for a prompt of just over this many tokens."""
    if isinstance(rate, Decimal):
        return float(rate)
    reached = [step.price for step in rate.tiers if step.start <= above_tokens]
    return float([rate.base, *reached][-1])
