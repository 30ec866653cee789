"""/api/keys/: a key's secret is in the reply that creates it, and in no other."""

from functools import cached_property
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from sotto_app.api.manage.base import StrictSerializer
from sotto_app.models import ApiKey, Team
from sotto_app.models.fields import validate_patterns
from sotto_app.services.access import keys
from sotto_app.services.access.limits import annotate_spending, load_refusals
from sotto_app.services.runs import webhooks


def make_patterns_field(help_text: str) -> serializers.ListField:
    names = serializers.CharField(max_length=200)
    return serializers.ListField(
        child=names, required=False, validators=[validate_patterns], help_text=help_text
    )


def make_team_field(**options: Any) -> "serializers.SlugRelatedField[Team]":
    teams = Team.objects.all()
    return serializers.SlugRelatedField(
        "name", queryset=teams, required=False, allow_null=True, **options
    )


class KeySerializer(StrictSerializer[ApiKey], serializers.ModelSerializer[ApiKey]):
    allowed_models = make_patterns_field("Model names, with * as a wildcard. Empty allows all.")
    allowed_tools = make_patterns_field(
        "Server tools, with * as a wildcard. Empty grants none, or all to an administrator."
    )
    team = make_team_field()
    owner = serializers.SlugRelatedField(
        "username", queryset=User.objects.all(), required=False, allow_null=True
    )
    status = serializers.CharField(
        read_only=True, help_text="active, expired, suspended or revoked"
    )
    spent_this_month = serializers.FloatField(read_only=True, help_text="US dollars.")
    refusals = serializers.SerializerMethodField(help_text="Refused requests, by reason.")
    webhook_secret = serializers.CharField(
        read_only=True, allow_null=True, help_text="Only in the reply that makes it."
    )
    renew_webhook_secret = serializers.BooleanField(write_only=True, required=False)

    class Meta:
        model = ApiKey
        fields: tuple[str, ...] = (
            *("id", "name", "prefix", "status", "is_admin", "created_at", "expires_at"),
            *("revoked_at", "allowed_models", "allowed_tools", "hide_reasoning", "keep_no_text"),
            *("skill_matching", "mask_personal_data"),
            *("requests_per_minute", "tokens_per_minute", "monthly_budget", "spent_this_month"),
            *("webhook_url", "webhook_secret", "renew_webhook_secret", "refusals"),
            *("shared_memory", "team", "owner"),
        )

    @cached_property
    def _refusals(self) -> dict[int, dict[str, int]]:
        return load_refusals()

    def get_refusals(self, key: ApiKey) -> dict[str, int]:
        return self._refusals[key.pk]

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        key = self.instance or ApiKey()
        pair = (given.get("team", key.team), given.get("owner", key.owner))
        if pair != (key.team, key.owner):
            keys.check_owner(*pair)
        return given

    def update(self, key: ApiKey, validated_data: dict[str, Any]) -> ApiKey:
        keys.save_changes(_set_fields(key, **validated_data))
        return key


class NewKeySerializer(KeySerializer):
    key = serializers.CharField(read_only=True, help_text="The secret. It is shown only here.")

    class Meta(KeySerializer.Meta):
        fields = ("key", *KeySerializer.Meta.fields)

    def create(self, validated_data: dict[str, Any]) -> ApiKey:
        key: Any = _set_fields(ApiKey(), **validated_data)
        key.key, key.spent_this_month = keys.issue_secret(key), 0
        return key


def _set_fields(key: Any, renew_webhook_secret: bool = False, **fields: Any) -> ApiKey:
    for name, value in fields.items():
        setattr(key, name, value)
    key.webhook_secret = webhooks.issue_webhook_secret(key, renew_webhook_secret)
    return key


class CatalogAddressSerializer(serializers.Serializer):
    url = serializers.URLField(help_text="It is shown only here.")


class KeyViewSet(viewsets.ModelViewSet[ApiKey]):
    """API keys. Deleting one revokes it: the row stays, since its runs name it."""

    queryset = ApiKey.objects.none()
    lookup_value_regex = "[0-9]+"

    def get_queryset(self) -> QuerySet[ApiKey]:
        return annotate_spending()

    def get_serializer_class(self) -> type[KeySerializer]:
        return NewKeySerializer if self.action == "create" else KeySerializer

    @extend_schema(methods=["POST"], request=None, responses={201: CatalogAddressSerializer})
    @extend_schema(methods=["DELETE"], responses={204: None})
    @action(["POST", "DELETE"], detail=True)
    def catalog(self, request: Request, pk: str) -> Response:
        """Replace or withdraw the key's private address, which reads only its skills."""
        key = self.get_object()
        if request.method == "DELETE":
            keys.withdraw_catalog_path(key)
            return Response(status=204)
        return Response({"url": request.build_absolute_uri(keys.issue_catalog_path(key))}, 201)

    def perform_destroy(self, key: ApiKey) -> None:
        keys.revoke(key)
