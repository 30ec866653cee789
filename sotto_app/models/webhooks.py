"""The webhooks that workers send: a background run's end, and alerts."""

from uuid import uuid4

from django.db import models
from django.db.models import Q

from sotto_app.models.runs import Run


class Delivery(models.Model):
    created_at = models.DateTimeField()
    due_at = models.DateTimeField(null=True)  # None once it is delivered or given up
    attempts = models.IntegerField(default=0)
    delivered_at = models.DateTimeField(null=True)
    error = models.CharField(max_length=500, blank=True)  # of the last attempt

    class Meta:
        abstract = True

    def __str__(self) -> str:
        if self.delivered_at:
            return "Delivered."
        if not self.attempts:
            return "Waiting for a worker to send it."
        outlook = f"The next is at {self.due_at:%H:%M} UTC." if self.due_at else "It was the last."
        return f"Attempt {self.attempts} failed. {self.error} {outlook}"


class WebhookDelivery(Delivery):
    """The call that tells of a run's end. It is committed with that end, so a crash loses none."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="webhook")

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(fields=["due_at"], name="webhook_due", condition=Q(due_at__isnull=False))
        ]


class Alert(Delivery):
    """Something that the operator is told once. The row stays for as long as that still holds."""

    id = models.UUIDField(primary_key=True, default=uuid4)
    kind = models.CharField(max_length=32)
    subject = models.CharField(max_length=200)
    text = models.TextField()
    data = models.JSONField()
    seen_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["kind", "subject"], name="alert_once")]
