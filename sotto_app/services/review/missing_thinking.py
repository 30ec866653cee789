"""Noticing, from its stored runs, that a model ignores the request to think inside tags."""

from dataclasses import dataclass

from sotto_app.models import Model, Run, StoredStep
from sotto_app.services.routing.defaults import compute_state, edit_defaults, find_model, read_model

SEARCHED_RUNS = 200
MAX_REPLIES = 10
MIN_REPLIES = 5
MIN_SHARE = 0.8


@dataclass(frozen=True, slots=True)
class MissingThinking:
    model: Model  # unsaved, if the admin has none by its name
    without_thinking: int
    replies: int

    @property
    def state(self) -> str:
        return compute_state(self.model)


def find_missing_thinking(model: Model) -> MissingThinking | None:
    """Return the evidence if `auto` asks a model for tags, and its latest replies lack them."""
    public = read_model(model)
    is_prompted = any(route.target.profile.strategy == "prompted" for route in public.routes)
    if not is_prompted or public.thinking.get("mode", "auto") != "auto":
        return None
    latest = Run.objects.filter(model=model.name)[:SEARCHED_RUNS]
    tokens = {
        id: thought
        for id, status, strategy, thought in latest.values_list(
            "id", "status", "strategy", "reasoning_tokens"
        )
        if (status, strategy) == (Run.Status.COMPLETED, "prompted")
    }
    # A reply that only calls a tool often has no thinking, whatever the model.
    answers = StoredStep.objects.filter(run__in=tokens, type="answer")
    answered = set(answers.values_list("run", flat=True))
    replies = [thought for id, thought in tokens.items() if id in answered][:MAX_REPLIES]
    if len(replies) < MIN_REPLIES or replies.count(0) < MIN_SHARE * len(replies):
        return None
    return MissingThinking(model, replies.count(0), len(replies))


def explain_missing_thinking(run: Run) -> MissingThinking | None:
    """Return the evidence about a run's model, if the run is one that came without thinking."""
    if run.status != Run.Status.COMPLETED or run.strategy != "prompted" or run.reasoning_tokens:
        return None
    return find_missing_thinking(find_model(run.model))


def switch_to_staged(name: str, seen: str) -> Model:
    """Make `staged` a model's default, or raise RequestError."""
    with edit_defaults(name, seen) as model:
        routes = read_model(model).routes
        if any(route.target.profile.has_native_reasoning for route in routes):
            # As the model's strategy, it would hide that those routes have reasoning to steer.
            model.thinking = (model.thinking or {}) | {"mode": "staged"}
        else:
            model.strategy = "staged"
    return model
