from django.db import models


class ApiKey(models.Model):
    """Only a digest of the key is kept, and its first characters so that people can tell it."""

    cache_topic = "keys"

    name = models.CharField(max_length=100)
    prefix = models.CharField(max_length=16, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    from_environment = models.BooleanField(default=False, editable=False)
    is_admin = models.BooleanField(
        "administrator", default=False, help_text="May read every run and change the set-up."
    )
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True, editable=False)
    allowed_models = models.JSONField(
        default=list, blank=True, help_text="Model names, with * as a wildcard. Empty allows all."
    )
    allowed_tools = models.JSONField(
        default=list, blank=True, help_text="Server tools, with * as a wildcard. Empty allows all."
    )
    hide_reasoning = models.BooleanField(
        default=False, help_text="Send no thinking to this key, since thinking may quote a skill."
    )

    class Meta:
        verbose_name = "API key"
        ordering = ["name", "id"]

    def __str__(self) -> str:
        return self.name
