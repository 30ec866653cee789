"""Git repositories that skills are synced from."""

import re

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, RegexValidator
from django.db import models

from sotto_app.models.fields import JSONTextField, encrypt_secret, update_secret
from sotto_app.skills.skill import check_path, normalize_path


def validate_git_url(url: str) -> None:
    from sotto_app.skills.git import parse_url  # Most processes never need git.

    try:
        parse_url(url)
    except ValueError as error:
        raise ValidationError(str(error)) from None


def validate_folder(path: str) -> None:
    if (folder := normalize_path(path).strip("/")) and check_path(folder):
        raise ValidationError("Enter a folder inside the repository, such as skills.")


class SkillSource(models.Model):
    class Status(models.TextChoices):
        IDLE = "idle"
        RUNNING = "running"

    name = models.SlugField(max_length=64, unique=True)
    url = models.CharField(
        "URL",
        max_length=2000,
        validators=[validate_git_url],
        help_text="Such as https://host/skills.git, or git@host:skills.git.",
    )
    ref = models.CharField(
        "branch or tag",
        max_length=255,
        blank=True,
        validators=[RegexValidator(r"\A\w[\w./+@-]*\Z", "Enter a branch or tag, such as main.")],
        help_text="Empty means the default branch.",
    )
    path = models.CharField(
        "folder",
        max_length=1000,
        blank=True,
        validators=[validate_folder],
        help_text="Empty means the whole repository.",
    )
    publish = models.BooleanField(
        default=False, help_text="Make changes live at once. Otherwise they arrive as drafts."
    )
    interval_minutes = models.PositiveIntegerField(
        "minutes between syncs",
        default=15,
        validators=[MaxValueValidator(1_000_000)],
        help_text="0 syncs only on demand and from the webhook.",
    )
    sealed_token = models.TextField(blank=True, editable=False)
    sealed_webhook_secret = models.TextField(blank=True, editable=False)

    status = models.CharField(max_length=8, choices=Status, default=Status.IDLE, editable=False)
    lease_epoch = models.IntegerField(default=0, editable=False)
    lease_expires_at = models.DateTimeField(null=True, editable=False)
    due_at = models.DateTimeField(null=True, editable=False)

    # The last sync that succeeded, and the error of the last attempt.
    synced_at = models.DateTimeField(null=True, editable=False)
    commit = models.CharField(max_length=64, blank=True, editable=False)
    problems = JSONTextField(default=list, editable=False)
    error = models.TextField(blank=True, editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def folder(self) -> str:
        return normalize_path(self.path).strip("/")

    @property
    def has_token(self) -> bool:
        return bool(self.sealed_token)

    @property
    def has_webhook_secret(self) -> bool:
        return bool(self.sealed_webhook_secret)

    def set_secrets(self, url: str, token: str | None, webhook_secret: str | None) -> None:
        """Store the secrets that go with a URL, or raise ValidationError. None keeps a secret."""
        if token and url.startswith("https:") and not re.fullmatch(r"[!-~]+", token):
            raise ValidationError("For https, enter a token or user:password, on one line.")
        sealed = update_secret(self.sealed_token, token, self.url, url)
        if not url.startswith(("https:", "file:")) and not sealed:
            raise ValidationError("For ssh, enter a private key without a passphrase.")
        self.sealed_token = sealed
        if webhook_secret is not None:
            self.sealed_webhook_secret = encrypt_secret(webhook_secret)
