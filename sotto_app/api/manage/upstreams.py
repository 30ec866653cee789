"""/api/upstreams/ and /api/models/."""

import dataclasses
from typing import Any, TypeVar

from django.core.exceptions import ValidationError
from django.db import IntegrityError, models, transaction
from django.db.models import ProtectedError
from rest_framework import exceptions, serializers, viewsets

from sotto_app.api.manage.base import StrictDictField, StrictSerializer
from sotto_app.api.manage.tools import NameField
from sotto_app.core.plan import Profile, ThinkingConfig
from sotto_app.models import Model, Route, Skill, Tool, Upstream
from sotto_app.models.fields import validate_profile, validate_thinking, validate_upstream_key

M = TypeVar("M", bound=models.Model)

MAX_ROUTES = 100


class Conflict(exceptions.APIException):
    status_code = 409


class AtomicSerializer(StrictSerializer[M], serializers.ModelSerializer[M]):
    def save(self, **kwargs: Any) -> M:
        try:
            with transaction.atomic():
                return super().save(**kwargs)
        except IntegrityError:
            raise Conflict("Another request changed this at the same time. Try again.") from None


class UpstreamSerializer(AtomicSerializer[Upstream]):
    api_key = serializers.CharField(
        write_only=True,
        required=False,
        allow_blank=True,
        validators=[validate_upstream_key],
        help_text='Stored encrypted, and never shown again. "" removes it.',
    )
    has_api_key = serializers.BooleanField(read_only=True)
    provider_in_force = serializers.CharField(read_only=True)

    class Meta:
        model = Upstream
        fields = (
            *("name", "base_url", "api_key", "has_api_key", "provider", "provider_in_force"),
            *("timeout_seconds", "retries", "enabled"),
        )

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        upstream = self.instance or Upstream()
        try:
            upstream.set_api_key(
                attrs.pop("api_key", None), attrs.get("base_url", upstream.base_url)
            )
        except ValidationError as error:
            raise serializers.ValidationError({"api_key": error.messages}) from None
        return attrs | {"sealed_api_key": upstream.sealed_api_key}


class RouteSerializer(StrictSerializer[Route], serializers.ModelSerializer[Route]):
    upstream = NameField("name", queryset=Upstream.objects.all())

    class Meta:
        model = Route
        fields = ("upstream", "upstream_model", "weight", "fallback")

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if "upstream" not in attrs:  # A PATCH makes nested fields optional too.
            raise serializers.ValidationError({"upstream": ["This field is required."]})
        return attrs


class ModelSerializer(AtomicSerializer[Model]):
    routes = serializers.ListSerializer[Route](
        child=RouteSerializer(),
        required=False,
        max_length=MAX_ROUTES,
        help_text="They replace the saved ones. With none, the default upstream serves the model.",
    )
    thinking = StrictDictField(
        ["type", *(field.name for field in dataclasses.fields(ThinkingConfig))],
        required=False,
        validators=[validate_thinking],
        help_text="Defaults for `thinking`.",
    )
    profile = StrictDictField(
        [field.name for field in dataclasses.fields(Profile) if field.name != "provider"],
        required=False,
        validators=[validate_profile],
        help_text="Profile fields to override.",
    )
    skills = NameField("name", many=True, required=False, queryset=Skill.objects.all())
    tools = NameField("name", many=True, required=False, queryset=Tool.objects.all())

    class Meta:
        model = Model
        fields = (
            *("name", "enabled", "routes", "strategy", "thinking", "profile", "context_tokens"),
            *("input_price", "cached_input_price", "cache_write_price", "output_price"),
            *("skills", "skill_matching", "tools", "skill_tools"),
        )

    def create(self, validated_data: dict[str, Any]) -> Model:
        routes = validated_data.pop("routes", None)
        return _replace_routes(super().create(validated_data), routes)

    def update(self, model: Model, validated_data: dict[str, Any]) -> Model:
        routes = validated_data.pop("routes", None)
        return _replace_routes(super().update(model, validated_data), routes)


def _replace_routes(model: Model, routes: list[dict[str, Any]] | None) -> Model:
    if routes is not None:
        model.routes.all().delete()
        for route in routes:
            Route.objects.create(model=model, **route)
    return model


class UpstreamViewSet(viewsets.ModelViewSet[Upstream]):
    """Servers that speak OpenAI's protocol."""

    queryset = Upstream.objects.all()
    serializer_class = UpstreamSerializer
    lookup_field = "name"
    lookup_value_regex = "[a-zA-Z0-9_-]+"

    def perform_destroy(self, upstream: Upstream) -> None:
        try:
            upstream.delete()
        except ProtectedError:
            names = Model.objects.filter(routes__upstream=upstream).distinct()
            raise Conflict(f"These models use it: {', '.join(map(str, names))}.") from None


class ModelViewSet(viewsets.ModelViewSet[Model]):
    """The names that clients send as `model`, and what stands behind each."""

    queryset = Model.objects.prefetch_related("routes__upstream", "skills", "tools")
    serializer_class = ModelSerializer
    lookup_field = "name"
    lookup_value_regex = r"[^\x00]+"  # Names such as meta/llama-3.1:8b are common.
