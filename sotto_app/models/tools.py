from django.db import models


class Tool(models.Model):
    cache_topic = "tools"

    name = models.CharField(max_length=64, unique=True)

    def __str__(self) -> str:
        return self.name
