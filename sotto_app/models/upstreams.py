"""Upstream servers, and the public model names that lead to them."""

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from sotto_app.core.providers import PROVIDERS, detect_provider
from sotto_app.core.thinking import list_model_strategies
from sotto_app.models.fields import (
    update_secret,
    validate_base_url,
    validate_dollars,
    validate_line,
    validate_profile,
    validate_thinking,
    validate_timeout,
)
from sotto_app.models.skills import Skill
from sotto_app.models.tools import Tool

MAX_SMALL_INTEGER = 2**15 - 1


def _make_price_field(
    label: str, note: str = ""
) -> "models.FloatField[float | None, float | None]":
    help_text = f"US dollars for a million tokens. {note}".strip()
    return models.FloatField(
        label, null=True, blank=True, validators=[validate_dollars], help_text=help_text
    )


class Upstream(models.Model):
    cache_topic = "models"

    name = models.SlugField(max_length=64, unique=True, help_text="How traces refer to it.")
    base_url = models.CharField(
        "base URL",
        max_length=500,
        validators=[validate_base_url],
        help_text="Such as https://api.openai.com/v1 or http://localhost:11434/v1.",
    )
    sealed_api_key = models.TextField(blank=True, editable=False)
    provider = models.CharField(
        max_length=32,
        blank=True,
        choices=[(name, name) for name in PROVIDERS],
        help_text="Whose rules it follows. Choose it for vLLM, llama.cpp or a proxy.",
    )
    timeout_seconds = models.FloatField(
        default=600,
        validators=[validate_timeout],
        help_text="How long to wait for a whole reply, or for a stream's next chunk.",
    )
    retries = models.PositiveSmallIntegerField(
        default=2,
        validators=[MaxValueValidator(10)],
        help_text="Further tries after a failure that may pass, once other routes have been tried.",
    )
    enabled = models.BooleanField(default=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def provider_in_force(self) -> str:
        return self.provider or detect_provider(self.base_url)

    @property
    def has_api_key(self) -> bool:
        return bool(self.sealed_api_key)

    def set_api_key(self, key: str | None, base_url: str) -> None:
        """Store a key, or keep the saved key if None. Call this before `base_url` changes."""
        self.sealed_api_key = update_secret(self.sealed_api_key, key, self.base_url, base_url)


class Model(models.Model):
    cache_topic = "models"

    name = models.CharField(
        max_length=200,
        unique=True,
        validators=[validate_line],
        help_text="The model name that clients send.",
    )
    enabled = models.BooleanField(default=True)
    strategy = models.CharField(
        max_length=16,
        blank=True,
        choices=list_model_strategies,
        help_text="How it thinks. Leave empty to follow the provider's profile.",
    )
    thinking = models.JSONField(
        default=dict,
        blank=True,
        validators=[validate_thinking],
        help_text="Defaults for a request's `thinking` field.",
    )
    profile = models.JSONField(
        default=dict,
        blank=True,
        validators=[validate_profile],
        help_text="Fields of the provider's profile to override.",
    )
    context_tokens = models.PositiveIntegerField(
        null=True,
        blank=True,
        validators=[MinValueValidator(1), MaxValueValidator(2**31 - 1)],
        help_text="Old tool results are shortened as a run nears this size.",
    )
    input_price = _make_price_field("input price")
    cached_input_price = _make_price_field("cached input price", "Empty means the input price.")
    cache_write_price = _make_price_field("cache write price", "Empty means the input price.")
    output_price = _make_price_field("output price", "Thinking counts as output.")
    skills = models.ManyToManyField(
        Skill, blank=True, related_name="default_for", help_text="Given to every request."
    )
    tools = models.ManyToManyField(
        Tool, blank=True, related_name="offered_by", help_text="Offered in every request."
    )
    skill_matching = models.BooleanField(
        default=True,
        help_text="Match requests to skills. Its own and always-on ones apply anyway.",
    )
    skill_tools = models.BooleanField(
        default=False, help_text="Let the model load skills that came close to firing."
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
        validators=[MinValueValidator(1), MaxValueValidator(MAX_SMALL_INTEGER)],
        help_text="Its share of the traffic among routes of the same fallback order.",
    )
    fallback = models.PositiveSmallIntegerField(
        "fallback order",
        default=0,
        validators=[MaxValueValidator(MAX_SMALL_INTEGER)],
        help_text="0 takes traffic; 1 is tried if those fail; then 2.",
    )

    class Meta:
        ordering = ["fallback", "id"]

    def __str__(self) -> str:
        return f"{self.upstream}: {self.upstream_model or self.model}"
