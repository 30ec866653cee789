"""The audit log. It listens to the models, so the admin, the API and commands all write to it."""

import getpass
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from django.contrib.auth.models import Group, User
from django.db import models
from django.db.models import signals

from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json
from sotto_app.models import ApiKey, AuditEntry, SkillSource, TestSet
from sotto_app.services.platform.requests import current_request

# Any other text is logged only as "changed", so that a new field cannot leak a secret.
SHOWN_TEXT = {
    *("name", "username", "email", "allowed_models", "allowed_tools", "shared_memory"),
    *("provider", "strategy", "thinking", "upstream_model", "header_names", "ref", "path"),
    *("model", "only_models", "only_keys", "only_skills"),
}
IGNORED = {"id", "created_at", "date_joined", "last_login", "discovered_at", "due_at", "enabled_at"}
HIDDEN = "(not shown)"

_is_paused = ContextVar("audit_is_paused", default=False)


def record(action: str, row: models.Model | str, changes: Json | None = None) -> None:
    """Add an entry about a row, or about something that is described in words."""
    if _is_paused.get():
        return
    subject = row if isinstance(row, str) else f"{row._meta.verbose_name} {row}"
    source, actor = _find_actor()
    AuditEntry.objects.create(
        source=source,
        actor=actor[:300],
        action=action,
        subject=make_storable(subject[:300]),
        changes=changes or {},
    )


@contextmanager
def pause() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def _find_actor() -> tuple[str, str]:
    request = current_request.get(None)
    if request is None:
        # Only the command's name, since its arguments may hold a secret.
        actor = " ".join(["sotto", *sys.argv[1:2]])
        with suppress(KeyError, OSError):  # A container's user may have no name.
            actor += f", run by {getpass.getuser()}"
        return AuditEntry.Source.COMMAND, actor
    if key_id := getattr(getattr(request, "auth", None), "key_id", None):
        key = ApiKey.objects.get(pk=key_id)
        owner = f", owned by {key.owner}" if key.owner else ""
        return AuditEntry.Source.API, f"key {key_id} ({key}){owner}"
    return AuditEntry.Source.ADMIN, request.user.get_username() or "sign-on"


def watch_models(candidates: Iterable[type[models.Model]]) -> None:
    """Log changes to people, test sets and the set-up, which is all that processes cache."""
    cached = [model for model in candidates if hasattr(model, "cache_topic")]
    watched: list[type[models.Model]] = [*cached, SkillSource, TestSet, User, Group]
    for model in watched:
        signals.pre_save.connect(_compare, model)
        signals.post_save.connect(_on_save, model)
        signals.pre_delete.connect(_on_delete, model)
        for field in model._meta.local_many_to_many:
            signals.m2m_changed.connect(_on_link, field.remote_field.through)


def _compare(sender: Any, instance: Any, raw: bool, update_fields: Any, **details: Any) -> None:
    instance._is_from_backup, instance._changes = raw, {}
    if raw or (update_fields and update_fields <= IGNORED):
        return
    before = sender._base_manager.filter(pk=instance.pk).first() or sender()
    for field in sender._meta.concrete_fields:
        is_saved = update_fields is None or not update_fields.isdisjoint(
            {field.name, field.attname}
        )
        is_same = field.value_from_object(before) == field.value_from_object(instance)
        if is_saved and not is_same and field.name not in IGNORED:
            instance._changes[field.name] = [_show(field, before), _show(field, instance)]


@contextmanager
def record_update(row: models.Model, fields: Iterable[str]) -> Iterator[None]:
    """Log a row's fields around a write that sends no signal, such as `update`."""
    _compare(type(row), row, False, frozenset(fields))
    yield
    _on_save(row, False, False)


def _show(field: "models.Field[Any, Any]", row: models.Model) -> Any:
    value = field.value_from_object(row)
    if value is None or value == "" or isinstance(value, bool):
        return value
    if field.is_relation or isinstance(field, models.DateField):
        return str(getattr(row, field.name))
    if field.name in SHOWN_TEXT or isinstance(value, int | float):
        return value
    if field.name.endswith("url"):  # A URL's path or query is often its secret.
        with suppress(ValueError):
            return urlsplit(value).hostname
    return HIDDEN


def _on_save(instance: Any, created: bool, raw: bool, **details: Any) -> None:
    if not raw and (created or instance._changes):
        record("added" if created else "changed", instance, instance._changes)


def _on_delete(instance: models.Model, **details: Any) -> None:
    record("deleted", instance)


def _on_link(instance: Any, action: str, model: Any, pk_set: Any, **details: Any) -> None:
    if getattr(instance, "_is_from_backup", False):
        return
    kind = str(model._meta.verbose_name_plural)
    if action == "post_clear":
        record("changed", instance, {kind: ["all", None]})
    elif action in ("post_add", "post_remove") and pk_set:
        names = sorted(map(str, model._base_manager.filter(pk__in=pk_set)))
        change = [None, names] if action == "post_add" else [names, None]
        record("changed", instance, {kind: change})
