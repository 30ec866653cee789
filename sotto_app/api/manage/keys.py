"""/api/keys/: a key's secret is in the reply that creates it, and in no other."""

from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers, viewsets

from sotto_app.models import ApiKey
from sotto_app.models.validators import validate_patterns
from sotto_app.services.gateway import keys
from sotto_app.services.gateway.key_usage import keys_with_spending
from sotto_app.services.workers import webhooks


def _patterns(help_text: str) -> serializers.ListField:
    names = serializers.CharField(max_length=200)
    return serializers.ListField(
        child=names, required=False, validators=[validate_patterns], help_text=help_text
    )


class KeySerializer(serializers.ModelSerializer[ApiKey]):
    allowed_models = _patterns("Model names, with * as a wildcard. Empty allows all.")
    allowed_tools = _patterns("Server tools, with * as a wildcard. Empty allows all.")
    status = serializers.CharField(read_only=True, help_text="active, expired or revoked")
    spent_this_month = serializers.FloatField(read_only=True, help_text="US dollars.")
    webhook_secret = serializers.CharField(
        read_only=True, allow_null=True, help_text="Only in the reply that makes it."
    )
    renew_webhook_secret = serializers.BooleanField(write_only=True, required=False)

    class Meta:
        model = ApiKey
        fields: tuple[str, ...] = (
            *("id", "name", "prefix", "status", "is_admin", "created_at", "expires_at"),
            *("revoked_at", "allowed_models", "allowed_tools", "hide_reasoning", "keep_no_text"),
            *("requests_per_minute", "tokens_per_minute", "monthly_budget", "spent_this_month"),
            *("webhook_url", "webhook_secret", "renew_webhook_secret"),
        )

    def to_internal_value(self, data: Any) -> Any:
        """A misspelt limit must not give a key without one."""
        given = super().to_internal_value(data)
        if unknown := data.keys() - self.fields.keys():
            names = sorted(unknown)[:10]
            raise serializers.ValidationError({n[:50]: ["A key has no such field."] for n in names})
        return given

    def update(self, key: ApiKey, validated_data: dict[str, Any]) -> ApiKey:
        keys.save_changes(_filled(key, **validated_data))
        return key


class NewKeySerializer(KeySerializer):
    key = serializers.CharField(read_only=True, help_text="The secret. It is shown only here.")

    class Meta(KeySerializer.Meta):
        fields = ("key", *KeySerializer.Meta.fields)

    def create(self, validated_data: dict[str, Any]) -> ApiKey:
        key: Any = _filled(ApiKey(), **validated_data)
        key.key, key.spent_this_month = keys.issue(key), 0
        return key


def _filled(key: Any, renew_webhook_secret: bool = False, **fields: Any) -> ApiKey:
    for name, value in fields.items():
        setattr(key, name, value)
    key.webhook_secret = webhooks.new_secret(key, renew_webhook_secret)
    return key


class KeyViewSet(viewsets.ModelViewSet[ApiKey]):
    """API keys. Deleting one revokes it: the row stays, since its runs name it."""

    queryset = ApiKey.objects.none()
    lookup_value_regex = "[0-9]+"

    def get_queryset(self) -> QuerySet[ApiKey]:
        return keys_with_spending()

    def get_serializer_class(self) -> type[KeySerializer]:
        return NewKeySerializer if self.action == "create" else KeySerializer

    def perform_destroy(self, key: ApiKey) -> None:
        keys.revoke(key)
