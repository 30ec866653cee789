"""API keys, what each has used, and attempts to sign in to the admin."""

from django.conf import settings
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models
from django.utils import timezone

from sotto_app.models.fields import validate_dollars, validate_line, validate_patterns
from sotto_app.models.teams import Team, make_team_field
from sotto_app.models.tools import validate_url


def match_suspended() -> models.Q:
    """Match the keys whose owner is deactivated, or is not in the key's team."""
    joined = Team.objects.filter(pk=models.OuterRef("team"), members=models.OuterRef("owner"))
    has_left = models.Q(~models.Exists(joined), owner__isnull=False, team__isnull=False)
    return models.Q(owner__is_active=False) | has_left


def _make_rate_field(
    label: str, help_text: str
) -> "models.PositiveIntegerField[int | None, int | None]":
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
    team = make_team_field("Its members see this key's runs, and its budget binds the key.")
    owner = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="api_keys",
        help_text="The key stops working if this person is deactivated or leaves its team.",
    )
    prefix = models.CharField(max_length=16, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    catalog_digest = models.CharField(max_length=64, blank=True, editable=False)  # of its address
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
        help_text=(
            "Server tools, with * as a wildcard. Empty grants none, or all to an administrator."
        ),
    )
    shared_memory = models.CharField(
        max_length=64,
        blank=True,
        validators=[RegexValidator(r"\A[a-z0-9-]+\Z", "Use only a to z, digits and hyphens.")],
        help_text=(
            "Empty gives each of this key's end users a memory of their own. Keys with the same "
            "name here share one memory, with all their end users. The name “default” has the "
            "node's other facts, such as those that Sotto 0.1 stored."
        ),
    )
    hide_reasoning = models.BooleanField(
        default=False, help_text="Send no thinking to this key, since thinking may quote a skill."
    )
    skill_matching = models.BooleanField(
        default=True,
        help_text="Match its requests to skills. Named and always-on ones apply anyway.",
    )
    keep_no_text = models.BooleanField(
        default=False,
        help_text="Its runs keep their figures once they end, but no message, thinking or answer.",
    )
    mask_personal_data = models.BooleanField(
        default=False,
        help_text="Mask emails, phone and card numbers and secrets in stored runs.",
    )
    requests_per_minute = _make_rate_field("requests a minute", "Refused requests do not count.")
    tokens_per_minute = _make_rate_field("tokens a minute", "Input, thinking and output together.")
    monthly_budget = models.FloatField(
        null=True,
        blank=True,
        validators=[validate_dollars],
        help_text="US dollars in a calendar month (UTC). Models with no price are refused.",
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
        if self.expires_at and self.expires_at <= timezone.now():
            return "expired"
        if self.owner_id and ApiKey.objects.filter(match_suspended(), pk=self.pk).exists():
            return "suspended"
        return "active"


class KeyUsage(models.Model):
    """What a key has spent in one month, and used in its latest minute. It outlives the runs."""

    pk = models.CompositePrimaryKey("key", "month")
    key = models.ForeignKey(ApiKey, models.CASCADE, db_index=False, related_name="usage")
    month = models.DateField()  # its first day
    cost = models.FloatField()
    minute_ends_at = models.DateTimeField()
    minute_tokens = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.month:%B %Y}"


class AdminUsage(models.Model):
    """What runs without a key have spent in one month: the playground, forks and evaluations."""

    month = models.DateField(primary_key=True)  # its first day
    cost = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.month:%B %Y}"


class Reservation(models.Model):
    """What one process has set aside from a budget. It expires unless the process renews it."""

    holder = models.CharField(max_length=32, primary_key=True)
    key = models.ForeignKey(ApiKey, models.CASCADE, null=True, related_name="+")
    team = models.ForeignKey(Team, models.CASCADE, null=True, related_name="+")
    amount = models.FloatField()  # US dollars
    expires_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.holder


class AdmittedRequest(models.Model):
    """A request of a key's latest minute, where Redis does not count them."""

    key = models.ForeignKey(ApiKey, models.CASCADE, db_index=False, related_name="+")
    admitted_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["key", "admitted_at"], name="request_by_key")]

    def __str__(self) -> str:
        return str(self.admitted_at)


class SignInAttempt(models.Model):
    """A sign-in that failed, or is still being checked."""

    # A digest, since people type their password into the wrong field.
    account = models.CharField(max_length=64, db_index=True)
    source = models.CharField(max_length=64, db_index=True)  # an address, or a known browser
    made_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.source
