"""What long runs need beside their steps: workers, webhook deliveries and idempotency keys."""

from django.db import models
from django.db.models import Q


class Worker(models.Model):
    """A worker's heartbeat. It is only shown: leases decide who owns a run."""

    name = models.CharField(max_length=200, primary_key=True)
    alive_until = models.DateTimeField()
    runs = models.IntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class WebhookDelivery(models.Model):
    """The call that tells of a run's end. It is committed with that end, so a crash loses none."""

    run = models.OneToOneField("Run", models.CASCADE, primary_key=True, related_name="webhook")
    created_at = models.DateTimeField()
    due_at = models.DateTimeField(null=True)  # None once it is delivered or given up
    attempts = models.IntegerField(default=0)
    delivered_at = models.DateTimeField(null=True)
    error = models.CharField(max_length=500, blank=True)  # of the last attempt

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(fields=["due_at"], name="webhook_due", condition=Q(due_at__isnull=False))
        ]

    def __str__(self) -> str:
        if self.delivered_at:
            return "Delivered."
        if not self.attempts:
            return "Waiting for a worker to send it."
        outlook = f"The next is at {self.due_at:%H:%M} UTC." if self.due_at else "It was the last."
        return f"Attempt {self.attempts} failed. {self.error} {outlook}"


class IdempotencyKey(models.Model):
    """The run that an `Idempotency-Key` header started. It is kept as long as that run."""

    id = models.CharField(max_length=32, primary_key=True)  # a digest of the API key and the header
    request_digest = models.CharField(max_length=32)
    run = models.ForeignKey("Run", models.CASCADE, related_name="+")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id
