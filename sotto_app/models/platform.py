"""What an installation's processes share: cache revisions, counters and heartbeats."""

from django.db import models


class Revision(models.Model):
    """A token that changes whenever anything in a topic does, so processes can drop their caches.

    A model joins a topic by naming it in its `cache_topic`.
    """

    topic = models.CharField(max_length=32, primary_key=True)
    token = models.CharField(max_length=32)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.topic


class Total(models.Model):
    """One series of a Prometheus counter. It outlives the runs that it counts."""

    pk = models.CompositePrimaryKey("name", "labels")
    name = models.CharField(max_length=64)
    labels = models.TextField()  # their values, as a JSON list
    value = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name}{self.labels}"


class Worker(models.Model):
    """A worker's heartbeat. It is only shown: leases decide who owns a run."""

    name = models.CharField(max_length=200, primary_key=True)
    alive_until = models.DateTimeField()
    runs = models.IntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class FormSubmission(models.Model):
    """A form that was sent in the admin lately, so that sending it again does nothing."""

    id = models.CharField(max_length=64, primary_key=True)
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)
    sealed_reply = models.TextField(blank=True)  # empty while it is under way

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id
