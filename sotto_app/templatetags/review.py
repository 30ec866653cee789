"""Template filters for a run's figures and texts."""

import re

from django import template

from sotto_app.core.codec import make_storable
from sotto_app.models import Run
from sotto_app.services.review.timeline import indent_json

register = template.Library()

TONES = {
    Run.Status.COMPLETED: "sotto-good",
    Run.Status.FAILED: "sotto-bad",
    Run.Status.AWAITING_APPROVAL: "sotto-warn",
    Run.Status.RUNNING: "sotto-info",
    Run.Status.QUEUED: "sotto-info",
}
UNKNOWN = "\u2013"
_MARKS = re.compile(r"^#+ |\B\*\*(\w[^*\n]*)(?<!\s)\*\*\B|`([^`\n]+)`")


@register.filter
def seconds(value: float | None) -> str:
    if not isinstance(value, int | float):
        return UNKNOWN
    if value < 1:
        return f"{value * 1000:.0f} ms"
    if value < 120:
        return f"{value:.1f} s"
    return f"{value / 60:.0f} min" if value < 7200 else f"{value / 3600:.1f} h"


@register.filter
def milliseconds(value: int | None) -> str:
    return seconds(None if value is None else value / 1000)


@register.filter
def figure(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value < 10**6 else f"{value / 10**6:,.1f} M"


@register.filter
def dollars(value: float | None) -> str:
    if not isinstance(value, int | float):
        return UNKNOWN
    if 0 < value < 0.0001:
        return "<$0.0001"
    return f"${value:.4f}" if 0 < value < 0.1 else f"${value:,.2f}"


@register.filter
def status_tone(status: Run.Status) -> str:
    return TONES.get(status, "")


@register.filter
def score_tone(score: int) -> str:
    if score == 3:
        return "sotto-warn"
    return "sotto-bad" if score < 3 else "sotto-good"


@register.filter
def clip(text: str, length: int) -> str:
    return make_storable(text if len(text) <= length else f"{text[:length]}…")


@register.filter
def readable(text: str) -> str:
    return make_storable(indent_json(text))


@register.filter
def plain(text: str) -> str:
    """Remove the marks of Markdown's headings, bold type and code, for a one-line preview."""
    return make_storable(_MARKS.sub(r"\1\2", text))
