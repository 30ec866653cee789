"""What the management API's resources share."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, TypeVar

from rest_framework import serializers
from rest_framework.pagination import PageNumberPagination

T = TypeVar("T")

MAX_NAMED_FIELDS = 10


class Pagination(PageNumberPagination):
    page_size = 50
    page_size_query_param = "page_size"
    max_page_size = 500


class StrictSerializer(serializers.Serializer[T]):
    # The base of every request body, since DRF alone would drop a misspelt field without a word.
    # Read-only fields are accepted and ignored, so that what GET returns can be sent by PUT.
    # A docstring here would describe every resource in the OpenAPI schema.

    def to_internal_value(self, data: Any) -> Any:
        _refuse_unknown_fields(data, self.fields.keys())
        return super().to_internal_value(data)


class StrictDictField(serializers.DictField):
    """An object that may hold only the given names."""

    def __init__(self, names: Collection[str], **options: Any) -> None:
        super().__init__(**options)
        self.names = names

    def to_internal_value(self, data: Any) -> Any:
        _refuse_unknown_fields(data, self.names)
        return super().to_internal_value(data)


def _refuse_unknown_fields(data: object, names: Collection[str]) -> None:
    """Raise a ValidationError that names each unknown field, with the nearest real field."""
    if not isinstance(data, dict):
        return
    if unknown := sorted(data.keys() - names)[:MAX_NAMED_FIELDS]:
        raise serializers.ValidationError(
            {name[:50]: [f"This field {describe_unknown_field(name, names)}."] for name in unknown}
        )


def describe_unknown_field(name: str, names: Collection[str]) -> str:
    [nearest] = get_close_matches(name[:50].lower(), list(names), n=1, cutoff=0)
    return f"is unknown; the nearest is '{nearest}'"
