"""Checking a model on each of its routes, and saving the settings that fit it."""

from dataclasses import dataclass, replace

from django.db import transaction

from sotto_app.core.plan import Target
from sotto_app.core.profiles import Profile
from sotto_app.models import Model
from sotto_app.runtime import demo
from sotto_app.services.checks.probes import PUZZLE, Probe, Prober, native_strategy
from sotto_app.services.gateway import upstreams
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import Catalog, catalog


@dataclass(frozen=True, slots=True)
class Fit:
    strategy: str
    tools: str
    opens_block: bool

    @classmethod
    def of(cls, profile: Profile) -> "Fit":
        return cls(profile.strategy, profile.tools, profile.opens_block)

    def __str__(self) -> str:
        tools = " and tools through the prompt" * (self.tools == "prompted")
        opened = ", with replies that begin inside their thinking" * self.opens_block
        return f"the strategy {self.strategy}{tools}{opened}"


@dataclass(frozen=True, slots=True)
class RouteReport:
    target: Target
    probes: tuple[Probe, ...]
    fit: Fit | None  # None where a failed call left it open


@dataclass(frozen=True, slots=True)
class ModelReport:
    routes: tuple[RouteReport, ...]

    @property
    def has_fault(self) -> bool:
        return any(route.fit is None for route in self.routes)

    @property
    def is_fitted(self) -> bool:
        return all(route.fit == Fit.of(route.target.profile) for route in self.routes)

    @property
    def offer(self) -> Fit | None:
        """What to save. A model has one strategy for all its routes, so they must agree."""
        fits = {route.fit for route in self.routes}
        is_demo = self.routes[0].target.upstream == demo.TARGET.upstream
        return fits.pop() if len(fits) == 1 and not self.is_fitted and not is_demo else None

    @property
    def advice(self) -> str:
        if self.has_fault:
            return "A call failed, so nothing is suggested. Mend its cause, and check again."
        if self.offer:
            return f"This model is best served by {self.offer}."
        if self.is_fitted:
            return f"Its settings fit: {self.routes[0].fit}."
        each = "; ".join(f"{route.target.upstream} needs {route.fit}" for route in self.routes)
        return f"No one setting can be saved: {each}."


def check_model(name: str) -> ModelReport:
    """Makes up to seven short calls on each route. Raises SottoError if it has no route."""
    known = catalog.now()
    targets = [way.target for way in known.model(name, Caller()).ways]
    return ModelReport(tuple(upstreams.wait_for_all(_check_route(known, t) for t in targets)))


async def _check_route(known: Catalog, target: Target) -> RouteReport:
    # With `opens_block` wrongly set, any answer would pass for reasoning.
    prober = Prober(known, target, "native").overriding(opens_block=False)
    first = await prober.ask(PUZZLE)
    if first.problem:
        return RouteReport(target, (Probe("Answers", None, first.problem.message[:500]),), None)
    native, evidence = native_strategy(first, target)
    opens_block = first.opened_by_template
    prober = replace(prober, mode="native" if native else "off")
    prober = prober.overriding(opens_block=opens_block, strategy=native or "prompted")
    seconds = sum(step.data.get("seconds", 0) for step in first.steps)
    probes = [
        Probe("Answers", True, f"Its first reply took {seconds:.1f} s."),
        Probe("Native reasoning", bool(native), evidence),
    ]
    unneeded = Probe("Thinking tags", False, "Not needed, since it reasons by itself.")
    tags = unneeded if native else await prober.tags()
    tools, how = await prober.tools("native"), "native"
    probes += [tags, tools]
    if tools.works is False:
        probes.append(await prober.tools("prompted"))
        how = "prompted" if probes[-1].works else target.profile.tools
    probes += [await prober.json_schema(), await prober.streaming()]
    fit = Fit(native or ("prompted" if tags.works else "staged"), how, opens_block)
    is_sure = all(probe.works is not None for probe in probes)
    return RouteReport(target, tuple(probes), fit if is_sure else None)


@transaction.atomic
def save_fit(name: str, fit: Fit) -> None:
    """A name that the default upstream serves becomes a model. Raises ValidationError."""
    model = Model.objects.filter(name=name).first() or Model(name=name)
    found = {"tools": fit.tools, "opens_block": fit.opens_block}
    kept = {field: value for field, value in model.profile.items() if field not in found}
    unusual = {field: value for field, value in found.items() if value != getattr(Profile(), field)}
    model.strategy, model.profile = fit.strategy, kept | unusual
    model.full_clean()
    model.save()
