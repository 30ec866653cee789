import sys
from importlib import import_module
from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.db.models.signals import post_migrate, post_save, pre_migrate, pre_save
from django.urls import register_converter
from django.urls.converters import StringConverter

from sotto_app.core.fields import parse_run_id


class RunIdConverter(StringConverter):
    """Reads `<run:id>` in a URL pattern."""

    def to_python(self, value: str) -> Any:
        return parse_run_id(value)

    def to_url(self, value: Any) -> str:
        return str(value)


register_converter(RunIdConverter, "run")


def _import_without_extras() -> None:
    """Import the modules of DRF and Unfold that load whatever optional libraries they find.

    Sotto uses none of the features that need those, and they would take 15 MB.
    """
    hidden = {"django.contrib.postgres", "pygments", "requests"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None fails an import.
    try:
        import_module("rest_framework.compat")
        import_module("unfold.overrides")
    finally:
        for name in hidden:
            del sys.modules[name]


class SottoConfig(AppConfig):
    name = "sotto_app"
    verbose_name = "Sotto"

    def ready(self) -> None:
        if apps.is_installed("rest_framework"):  # A worker serves no pages.
            _import_without_extras()
        from sotto_app.models.runs import run_ended
        from sotto_app.services.access import audit, keys, renames
        from sotto_app.services.access.roles import create_groups
        from sotto_app.services.operations import restores
        from sotto_app.services.platform import cache, metrics
        from sotto_app.services.runs import webhooks

        cache.watch_models(self.get_models())
        audit.watch_models(self.get_models())
        post_save.connect(keys.expire_owned_keys, "auth.User")
        for granted in renames.GRANTS:
            pre_save.connect(renames.update_grants, granted)
        for named in renames.JUDGE_FILTERS:
            pre_save.connect(renames.update_judges, named)
        post_migrate.connect(create_groups, self)
        pre_migrate.connect(restores.prepare_migration, self)
        post_migrate.connect(restores.check_for_restore, self)
        run_ended.connect(metrics.count_runs)
        run_ended.connect(webhooks.schedule_deliveries)
        if settings.SOTTO_TELEMETRY:
            from sotto_app.services.worker import telemetry

            run_ended.connect(telemetry.queue_runs)
