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
