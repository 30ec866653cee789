"""Finding a model's best settings: which to evaluate, which to recommend, and applying one."""

import json
import random
from dataclasses import asdict, dataclass, replace
from math import sqrt

from sotto_app.core.codec import compute_checksum
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.core.plan import Profile, ThinkingConfig
from sotto_app.core.strategies import STRATEGIES
from sotto_app.models import Model
from sotto_app.services.access.keys import Caller
from sotto_app.services.evaluations.report import Report, Score, Z, compare_scores
from sotto_app.services.evaluations.trials import Design, Variant, format_count
from sotto_app.services.routing.defaults import compute_state, edit_defaults, find_model, read_model
from sotto_app.services.routing.models import PublicModel, model_catalog

DEFAULT_CAP = 1.0
DEFAULT_CASES = 100
MIN_CASES = 20
MAX_UNPROVEN_GAP = 0.1  # A pass rate this far behind the best is not put down to chance.
TOO_FEW = "Too few cases to tell."
UNTUNED = ("judge_model", "max_tool_iterations")


# What to evaluate


def design_tuning(design: Design, name: str, max_cases: int = DEFAULT_CASES) -> Design:
    """Return a design with a model's sensible settings as its variants, or raise RequestError."""
    if max_cases < 1:
        raise RequestError("At least one case is needed.")
    model = model_catalog.now().get_model(name, Caller())
    count = len(design.cases)
    chosen = sorted(random.Random(0).sample(range(count), min(count, max_cases)))
    return replace(
        design,
        cases=[design.cases[at] for at in chosen],
        variants=list_variants(model),
        tuned_setup=_compute_setup(model),
    )


def list_variants(model: PublicModel) -> list[Variant]:
    """Return the model's present settings, and then the others that suit its profile.

    Each names every setting, so that an edit of the model's defaults cannot blur the results.
    """
    profile = model.order_targets("")[0].profile
    present = _read_defaults(model)
    single = replace(present, mode="auto", samples=1, select="vote", revisions=0)
    off = replace(single, effort="none", budget_tokens=None)
    if single.effort == "none":
        single = replace(single, effort=ThinkingConfig.effort)
    variants = [present]
    if not profile.always_reasons:
        variants.append(off)
    variants += [single, *_vary_strategy(single, profile)]
    variants += [
        replace(single, samples=3),
        replace(single, samples=5),
        replace(single, samples=3, select="judge"),
        replace(single, revisions=1),
    ]
    if profile.strategy == "prompted" and not profile.prefills_thinking:
        variants.append(replace(single, mode="staged", samples=3))  # It may ignore the tags.
    return list(dict.fromkeys(variants))


def _vary_strategy(single: Variant, profile: Profile) -> list[Variant]:
    if not profile.has_native_reasoning:
        own = STRATEGIES[profile.strategy].mode
        return [replace(single, mode=mode) for mode in ("prompted", "staged") if mode != own]
    if not profile.effort_field:
        return []
    # Efforts that the provider takes as the same would only be paid for twice.
    efforts: dict[str, str] = {}
    for effort in (single.effort, "low", "medium", "high"):
        efforts.setdefault(repr(profile.efforts.get(effort, effort)), effort)
    return [replace(single, effort=effort, budget_tokens=None) for effort in efforts.values()]


def _read_defaults(model: PublicModel) -> Variant:
    thinking = ThinkingConfig(**model.thinking)
    variant = Variant(
        model.name,
        thinking.resolved_effort(),
        mode=thinking.mode,
        samples=thinking.samples,
        select=thinking.select if thinking.samples > 1 else "vote",
        revisions=thinking.revisions,
        budget_tokens=thinking.budget_tokens,
    )
    if thinking.is_off:
        return replace(variant, effort="none", mode="auto", budget_tokens=None)
    return variant


def _compute_setup(model: PublicModel) -> str:
    """Return a checksum of what shapes a model's answers, apart from the tuned settings."""
    targets = [route.target for route in model.routes]
    routes = [(each.upstream_id, each.model, asdict(each.profile)) for each in targets]
    untuned = [model.thinking.get(name) for name in UNTUNED]
    setup = [routes, untuned, model.skills, model.skill_matching, model.tools]
    return compute_checksum({"setup": json.dumps(setup, sort_keys=True)})


# What to recommend


@dataclass(frozen=True, slots=True)
class Setting:
    score: Score
    variant: Variant
    is_best: bool = False
    is_clearly_worse: bool = False
    is_in_use: bool = False


@dataclass(frozen=True, slots=True)
class Advice:
    model: Model  # as it is now; unsaved, if the admin has none by its name
    settings: list[Setting]
    recommended: Setting | None
    finding: str
    evidence: str
    is_outdated: bool  # the rest of the model's set-up is no longer what was measured

    @property
    def state(self) -> str:
        return compute_state(self.model)

    @property
    def note(self) -> str:
        if self.is_outdated:
            return (
                f"'{self.model}' has been edited or removed since this was measured, so the "
                "figures may no longer hold."
            )
        routes = read_model(self.model).routes
        strategies = " or ".join(sorted({route.target.profile.strategy for route in routes}))
        return f"A is how the model was set at the start. Its own strategy (auto) is {strategies}."


def build_advice(report: Report) -> Advice:
    variants = [Variant(**each) for each in report.evaluation.variants]
    model = find_model(variants[0].model)
    public = read_model(model)
    ranked = sorted(report.spending, key=lambda each: (-each[0].passed, each[1]))
    best = next((score for score, _ in ranked if score.passed), None)
    settings = []
    for score, variant in zip(report.scores, variants, strict=True):
        is_worse = best is not None and compare_scores(report, best, score).is_regression
        is_in_use = variant == _read_defaults(public)
        settings.append(Setting(score, variant, score is best, is_worse, is_in_use))
    is_outdated = _compute_setup(public) != report.evaluation.tuned_setup
    return Advice(model, settings, *_recommend(report, settings, best), is_outdated)


def _recommend(
    report: Report, settings: list[Setting], best: Score | None
) -> tuple[Setting | None, str, str]:
    """Return the cheapest setting that is not clearly worse than the best, a finding and why."""
    count = len(report.counted)
    if count < MIN_CASES:
        evidence = f"Every setting was run on {format_count(count, 'case')}; it takes {MIN_CASES}."
        return None, TOO_FEW, f"{evidence} {_suggest_more(report)}"
    if best is None:
        return None, "No setting passed any case.", "Look at the errors, and at what is expected."
    spent = {score.letter: amount for score, amount in report.spending}
    contenders = [each for each in settings if each.score.graded and not each.is_clearly_worse]
    cheapest = min(contenders, key=lambda each: (spent[each.score.letter], -each.score.passed))
    score, label = cheapest.score, cheapest.variant.thinking_label
    finding, cases = f"Recommended: {score.letter} ({label}).", format_count(count, "case")
    if score is best:
        evidence = f"No setting passed more of the {cases}, and any cheaper one is clearly worse."
        return cheapest, finding, evidence
    difference = compare_scores(report, best, score)
    loss = compute_largest_loss(difference.better, difference.worse, count)
    evidence = (
        f"{score.letter} passed {score.passed:,} of {cases}, against {best.passed:,} for the best "
        f"({best.letter}), at {spent[score.letter] / spent[best.letter]:.0%} of the "
        f"{'cost' if report.is_priced else 'tokens'}. Chance could explain that gap, but "
        f"{score.letter} may be up to {100 * loss:.0f} points worse."
    )
    if best.passed - score.passed > MAX_UNPROVEN_GAP * count:
        return None, TOO_FEW, f"{evidence} {_suggest_more(report)}"
    return cheapest, finding, evidence


def _suggest_more(report: Report) -> str:
    if report.left_out:
        return "Raise the spending cap."
    if report.pending:
        return "Let it run to its end."
    return "Use more cases."


def compute_largest_loss(better: int, worse: int, pairs: int) -> float:
    """Return the upper end of Agresti and Min's 95% interval for a paired fall in the pass rate."""
    count, gap = pairs + 2, worse - better
    return min(1.0, (gap + Z * sqrt(better + worse + 1 - gap**2 / count)) / count)


# Applying


def apply_setting(advice: Advice, letter: str, seen: str) -> Setting:
    """Make a setting its model's defaults. Raise RequestError unless the model is as `seen`."""
    found = (each for each in advice.settings if each.score.letter == letter.upper())
    if not (setting := next(found, None)):
        last = advice.settings[-1].score.letter
        raise RequestError(f"Choose one of the settings, A to {last}.")
    with edit_defaults(setting.variant.model, seen) as model:
        kept: Json = {
            name: each for name, each in (model.thinking or {}).items() if name in UNTUNED
        }
        model.thinking = kept | {
            name: value
            for name, value in setting.variant.thinking.items()
            if value != getattr(ThinkingConfig, name)
        }
    return setting
