"""API keys, and what each has used."""

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils import timezone

from sotto_app.models.tools import validate_url
from sotto_app.models.validators import validate_dollars, validate_line, validate_patterns


def _a_minute(label: str, help_text: str) -> "models.PositiveIntegerField[int | None, int | None]":
    bounds = [MinValueValidator(1), MaxValueValidator(2**31 - 1)]
    return models.PositiveIntegerField(
        label, null=True, blank=True, validators=bounds, help_text=help_text
    )


class ApiKey(models.Model):
    """Only a digest of the key is kept, and its first characters so that people can tell it."""

    cache_topic = "keys"

    name = models.CharField(
        max_length=100, validators=[validate_line], help_text="Who or what uses it."
    )
    prefix = models.CharField(max_length=16, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    from_environment = models.BooleanField(default=False, editable=False)
    is_admin = models.BooleanField(
        "administrator", default=False, help_text="May read every run and change the set-up."
    )
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True, help_text="In UTC. Empty means never.")
    revoked_at = models.DateTimeField(null=True, blank=True, editable=False)
    allowed_models = models.JSONField(
        default=list,
        blank=True,
        validators=[validate_patterns],
        help_text="Model names, with * as a wildcard. Empty allows all.",
    )
    allowed_tools = models.JSONField(
        default=list,
        blank=True,
        validators=[validate_patterns],
        help_text="Server tools, with * as a wildcard. Empty allows all.",
    )
    hide_reasoning = models.BooleanField(
        default=False, help_text="Send no thinking to this key, since thinking may quote a skill."
    )
    keep_no_text = models.BooleanField(
        default=False,
        help_text="Its runs keep their figures once they end, but no message, thinking or answer.",
    )
    requests_per_minute = _a_minute("requests a minute", "Refused requests do not count.")
    tokens_per_minute = _a_minute("tokens a minute", "Input, thinking and output together.")
    monthly_budget = models.FloatField(
        null=True,
        blank=True,
        validators=[validate_dollars],
        help_text="US dollars in a calendar month (UTC). Only models with prices count.",
    )
    webhook_url = models.CharField(
        "webhook URL",
        max_length=2000,
        blank=True,
        validators=[validate_url],
        help_text="Called when a background run of this key ends.",
    )
    sealed_webhook_secret = models.TextField(blank=True, editable=False)

    class Meta:
        verbose_name = "API key"
        ordering = ["name", "id"]

    def __str__(self) -> str:
        return self.name

    @property
    def status(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= timezone.now() else "active"


class KeyUsage(models.Model):
    """What a key has spent in one month, and used in its latest minute. It outlives the runs."""

    pk = models.CompositePrimaryKey("key", "month")
    key = models.ForeignKey(ApiKey, models.CASCADE, db_index=False, related_name="usage")
    month = models.DateField()  # its first day
    cost = models.FloatField()
    minute_ends_at = models.DateTimeField()
    minute_requests = models.BigIntegerField()
    minute_tokens = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.month:%B %Y}"
