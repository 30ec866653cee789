from django.apps import AppConfig


class SottoConfig(AppConfig):
    name = "sotto_app"
    verbose_name = "Sotto"

    def ready(self) -> None:
        from sotto_app.services import cache

        cache.watch(self.get_models())
