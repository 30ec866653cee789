"""What people have changed, and how an identity provider's people and groups map to Sotto's."""

from django.conf import settings
from django.db import models

from sotto_app.models.fields import JSONTextField, validate_line
from sotto_app.models.teams import Team


class AuditEntry(models.Model):
    """One change. It names things in words, so that it outlives them."""

    class Source(models.TextChoices):
        ADMIN = "admin"
        API = "api", "API"
        COMMAND = "command"

    created_at = models.DateTimeField("time", auto_now_add=True)
    source = models.CharField("through", max_length=8, choices=Source)
    actor = models.CharField("who", max_length=300)
    action = models.CharField(max_length=16)
    subject = models.CharField("what", max_length=300)
    changes = JSONTextField(default=dict)  # by field, its value before and after

    class Meta:
        ordering = ["-id"]
        default_permissions = ("view",)
        verbose_name_plural = "audit log"

    def __str__(self) -> str:
        return f"{self.actor} {self.action} {self.subject}"


class ProviderGroup(models.Model):
    """What the members of one of the identity provider's groups get when they sign in."""

    cache_topic = "sign-on"

    name = models.CharField(
        max_length=300,
        unique=True,
        validators=[validate_line],
        help_text="Exactly as the provider sends it.",
    )
    teams = models.ManyToManyField(Team, blank=True, related_name="provider_groups")
    roles = models.ManyToManyField("auth.Group", blank=True, related_name="provider_groups")

    class Meta:
        ordering = ["name"]
        verbose_name = "sign-on group"

    def __str__(self) -> str:
        return self.name


class Identity(models.Model):
    """Who a user is at the identity provider. Names and addresses change hands; this does not."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, related_name="identity")
    issuer = models.CharField(max_length=500)
    subject = models.CharField(max_length=255)

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="identity_once")]

    def __str__(self) -> str:
        return self.subject
