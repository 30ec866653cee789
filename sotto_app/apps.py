from django.apps import AppConfig
from django.db.models.signals import post_migrate


class SottoConfig(AppConfig):
    name = "sotto_app"
    verbose_name = "Sotto"

    def ready(self) -> None:
        from sotto_app.services import cache
        from sotto_app.services.review.groups import create_groups

        cache.watch(self.get_models())
        post_migrate.connect(create_groups, self)
