"""Teams, and what each has spent."""

from django.conf import settings
from django.db import models

from sotto_app.models.fields import validate_dollars, validate_line, validate_patterns


class Team(models.Model):
    """People who share keys, runs, test sets, skills and a budget."""

    cache_topic = "keys"

    name = models.CharField(max_length=100, unique=True, validators=[validate_line])
    members = models.ManyToManyField(settings.AUTH_USER_MODEL, blank=True, related_name="teams")
    monthly_budget = models.FloatField(
        null=True,
        blank=True,
        validators=[validate_dollars],
        help_text="US dollars in a calendar month (UTC), for all its keys.",
    )
    allowed_models = models.JSONField(
        default=list,
        blank=True,
        validators=[validate_patterns],
        help_text="Model names, with * as a wildcard. Empty allows all.",
    )
    mask_personal_data = models.BooleanField(
        default=False,
        help_text="Mask emails, phone and card numbers and secrets in stored runs.",
    )
    second_person_publishes = models.BooleanField(
        "a second person publishes",
        default=False,
        help_text="Whoever last edited a skill's draft cannot publish it.",
    )

    class Meta:
        ordering = ["name"]
        permissions = [("view_all_teams", "Can use their roles in every team")]

    def __str__(self) -> str:
        return self.name


def make_team_field(help_text: str = "") -> "models.ForeignKey[Team | None, Team | None]":
    return models.ForeignKey(
        Team, models.PROTECT, null=True, blank=True, related_name="+", help_text=help_text
    )


class TeamUsage(models.Model):
    """What a team's keys have spent in one month. It stays when a key moves to another team."""

    pk = models.CompositePrimaryKey("team", "month")
    team = models.ForeignKey(Team, models.CASCADE, db_index=False, related_name="usage")
    month = models.DateField()  # its first day
    cost = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.month:%B %Y}"


class DailyUsage(models.Model):
    """What one of a team's keys has used of one model on one day."""

    pk = models.CompositePrimaryKey("team", "day", "key", "model")
    team = models.ForeignKey(Team, models.CASCADE, db_index=False, related_name="+")
    day = models.DateField()
    key = models.ForeignKey("ApiKey", models.CASCADE, db_index=False, related_name="+")
    model = models.CharField(max_length=200)
    tokens = models.BigIntegerField()
    cost = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.model} on {self.day}"
