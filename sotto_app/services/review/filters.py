"""What runs can be filtered by. The list, the API and `sotto runs export` share these names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django import forms

from sotto_app.models import Run
from sotto_app.models.fields import storable

SCORES = {"low": (1, 2), "high": (4, 5), "rated": (1, 2, 3, 4, 5)} | {
    str(score): (score,) for score in range(1, 6)
}
UNRATED = "unrated"
LARGEST_NUMBER = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Filters:
    q: str = ""
    status: str = ""
    model: str = ""
    skill: str = ""
    version: int | None = None
    tool: str = ""
    key: int | None = None
    end_user: str = ""
    metadata: tuple[tuple[str, str], ...] = ()
    score: str = ""
    since: datetime | None = None
    until: datetime | None = None
    min_seconds: float | None = None
    max_seconds: float | None = None
    min_cost: float | None = None
    max_cost: float | None = None
    conversation: UUID | None = None


class _Text(forms.CharField):
    """NUL is looked for as it was stored."""

    def to_python(self, value: Any) -> str:
        return storable(super().to_python(value) or "")


class _End(forms.DateTimeField):
    """A day without a time includes that day."""

    def to_python(self, value: Any) -> datetime | None:
        moment = super().to_python(value)
        if moment and ":" not in str(value) and moment.year < datetime.max.year:
            return moment + timedelta(days=1)
        return moment


def _count(label: str) -> forms.Field:
    return forms.IntegerField(label=label, min_value=0, max_value=LARGEST_NUMBER)


def _amount(label: str) -> forms.Field:
    return forms.FloatField(label=label, min_value=0, max_value=LARGEST_NUMBER)


class FilterForm(forms.Form):
    q = _Text(label="Search", help_text="Words in the request, the thinking or the answer.")
    status = forms.ChoiceField(choices=[("", "Any status"), *Run.Status.choices])
    model = _Text()
    skill = _Text(help_text="A name, or name@version.")
    version = _count("Skill version")
    tool = _Text()
    key = _count("API key")
    end_user = _Text()
    metadata = forms.Field(help_text="name=value, with commas between several.")
    score = forms.ChoiceField(
        choices=[
            *(("", "Any score"), (UNRATED, "Not rated yet"), ("rated", "Rated")),
            *(("low", "Low (1 or 2)"), ("high", "High (4 or 5)")),
            *((str(score), f"Exactly {score}") for score in range(1, 6)),
        ]
    )
    since = forms.DateTimeField(label="From", help_text="A day or a time, in UTC.")
    until = _End(label="To", help_text="A day, which is included, or a time.")
    min_seconds = _amount("Seconds, at least")
    max_seconds = _amount("Seconds, at most")
    min_cost = _amount("Cost in dollars, at least")
    max_cost = _amount("Cost in dollars, at most")
    conversation = forms.UUIDField()

    def __init__(self, given: Mapping[str, Any]) -> None:
        # `search` and `status__exact` are what DRF and Django's own lists call these.
        aliases = {"search": "q", "status__exact": "status"}
        super().__init__({aliases.get(name, name): given[name] for name in given})
        for field in self.fields.values():
            field.required = False

    def clean_metadata(self) -> tuple[tuple[str, str], ...]:
        text = (self.cleaned_data["metadata"] or "").strip()
        pairs = [pair.partition("=") for pair in re.split(r",(?=[^,=]+=)", text) if pair]
        if len(pairs) > 16 or not all(sign for _, sign, _ in pairs):
            raise forms.ValidationError("Write up to 16 pairs as name=value, such as plan=pro.")
        return tuple((name.strip(), storable(value.strip())) for name, _, value in pairs)

    def clean(self) -> None:
        given = self.cleaned_data
        if named := re.fullmatch(r"(.+)@([0-9]{1,9})", given.get("skill", "")):
            given["skill"], given["version"] = named[1], int(named[2])
        if given.get("version") is not None and not given.get("skill"):
            self.add_error("version", "Name the skill too.")

    def problems(self) -> str:
        return " ".join(f"{name}: {' '.join(map(str, why))}" for name, why in self.errors.items())

    def filters(self) -> Filters:
        return Filters(**self.cleaned_data)
