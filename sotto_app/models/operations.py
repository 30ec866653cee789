"""What all of an installation's processes count together."""

from django.db import models


class SignInAttempt(models.Model):
    """An attempt that failed, or is still being checked."""

    # A digest, since people type their password into the wrong field.
    account = models.CharField(max_length=64, db_index=True)
    source = models.CharField(max_length=64, db_index=True)  # an address, or a known browser
    made_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.source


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
