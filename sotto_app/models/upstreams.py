"""Upstream servers, and the public model names that lead to them."""

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from sotto_app.core.providers import PROVIDERS
from sotto_app.core.thinking import STRATEGIES
from sotto_app.models.skills import Skill
from sotto_app.models.tools import Tool


def _price(label: str) -> "models.FloatField[float | None, float | None]":
    help_text = "US dollars for a million tokens."
    return models.FloatField(
        label, null=True, blank=True, validators=[MinValueValidator(0)], help_text=help_text
    )


class Upstream(models.Model):
    cache_topic = "models"

    name = models.SlugField(max_length=64, unique=True)
    base_url = models.CharField("base URL", max_length=500)
    sealed_api_key = models.TextField(blank=True, editable=False)
    provider = models.CharField(
        max_length=32,
        blank=True,
        choices=[(name, name) for name in PROVIDERS],
        help_text="Whose rules it follows. Leave empty to tell by the URL.",
    )
    timeout_seconds = models.FloatField(
        default=600,
        validators=[MinValueValidator(0.1), MaxValueValidator(86_400)],
        help_text="How long to wait for a whole reply, or for a stream's next chunk.",
    )
    retries = models.PositiveSmallIntegerField(default=2, validators=[MaxValueValidator(10)])
    enabled = models.BooleanField(default=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Model(models.Model):
    cache_topic = "models"

    name = models.CharField(max_length=200, unique=True, help_text="What clients send as `model`.")
    enabled = models.BooleanField(default=True)
    strategy = models.CharField(
        max_length=16,
        blank=True,
        choices=[(name, name) for name in STRATEGIES],
        help_text="How it thinks. Leave empty to follow the provider's profile.",
    )
    thinking = models.JSONField(
        default=dict, blank=True, help_text="Defaults for a request's `thinking` field."
    )
    profile = models.JSONField(
        default=dict, blank=True, help_text="Fields of the provider's profile to override."
    )
    context_tokens = models.PositiveIntegerField(
        null=True, blank=True, help_text="Old tool results are shortened as a run nears this size."
    )
    input_price = _price("input price")
    cached_input_price = _price("cached input price")
    output_price = _price("output price")
    skills = models.ManyToManyField(
        Skill, blank=True, related_name="default_for", help_text="Given to every request."
    )
    tools = models.ManyToManyField(Tool, blank=True, related_name="offered_by")
    skill_tools = models.BooleanField(
        default=False, help_text="Let the model read skills' files and load skills that came close."
    )

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Route(models.Model):
    """One of the upstreams behind a model. A model with none uses the default upstream."""

    cache_topic = "models"

    model = models.ForeignKey(Model, models.CASCADE, related_name="routes")
    upstream = models.ForeignKey(Upstream, models.PROTECT, related_name="routes")
    upstream_model = models.CharField(
        max_length=200, blank=True, help_text="The model's name there, if it differs."
    )
    weight = models.PositiveSmallIntegerField(
        default=1,
        validators=[MinValueValidator(1)],
        help_text="Its share of the traffic among routes of the same fallback order.",
    )
    fallback = models.PositiveSmallIntegerField(
        "fallback order", default=0, help_text="0 takes traffic; 1 is tried if those fail; then 2."
    )

    class Meta:
        ordering = ["fallback", "id"]

    def __str__(self) -> str:
        return f"{self.upstream}: {self.upstream_model or self.model}"
