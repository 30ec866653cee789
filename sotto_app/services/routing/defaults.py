"""Changing how a model thinks by default, without undoing a change that nobody has seen."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import transaction

from sotto_app.core.codec import compute_checksum
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.models import Model
from sotto_app.models.fields import describe_validation_error
from sotto_app.services.access.keys import Caller
from sotto_app.services.routing.models import PublicModel, load_public_model, model_catalog


def find_model(name: str) -> Model:
    """Return a model's row, or an unsaved one if the admin has none by that name."""
    return Model.objects.filter(name=name).first() or Model(name=name)


def read_model(model: Model) -> PublicModel:
    """Return what `find_model` found as requests get it. One that cannot be used has no routes."""
    if model.pk:
        return load_public_model(model)
    try:
        return model_catalog.now().get_model(model.name, Caller())
    except SottoError:
        return PublicModel(model.name, ())


def compute_state(model: Model) -> str:
    """Return a checksum of how a model thinks, for a form to send back."""
    thinking = json.dumps(model.thinking or {}, sort_keys=True)
    return compute_checksum({"id": model.pk, "strategy": model.strategy, "thinking": thinking})


@contextmanager
def edit_defaults(name: str, seen: str) -> Iterator[Model]:
    """Yield a model to change, and save it. Raise RequestError unless its state is `seen`."""
    with transaction.atomic():
        model = Model.objects.select_for_update().filter(name=name).first() or Model(name=name)
        if compute_state(model) != seen:
            raise RequestError(
                f"The thinking settings of '{name}' have changed in the meantime, so nothing was "
                "saved. Look at them, and try again.",
                409,
            )
        if not model.pk and not settings.UPSTREAM_BASE_URL:
            raise RequestError(f"There is no model named '{name}' in the admin.", 404)
        yield model
        try:
            model.full_clean()
        except ValidationError as error:
            raise RequestError(describe_validation_error(error)) from None
        model.save()
