from django.db import models


class Skill(models.Model):
    cache_topic = "skills"

    name = models.CharField(max_length=255, unique=True)

    def __str__(self) -> str:
        return self.name
