"""`/api/skill-sources/`: git repositories that skills are synced from."""

from typing import Any

from django.core.exceptions import ValidationError
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sotto_app.api.manage.skills import ImportProblemSerializer
from sotto_app.api.manage.upstreams import AtomicSerializer
from sotto_app.models import SkillSource
from sotto_app.services.skills import sources


def _make_secret_field(meaning: str, min_length: int | None = None) -> serializers.CharField:
    return serializers.CharField(
        write_only=True,
        required=False,
        allow_blank=True,
        min_length=min_length,
        max_length=20_000,
        help_text=f'{meaning} Stored encrypted, and never shown again. "" removes it.',
    )


class SkillSourceSerializer(AtomicSerializer[SkillSource]):
    token = _make_secret_field("A token or user:password for https, or a private key for ssh.")
    webhook_secret = _make_secret_field("What the repository's host signs webhooks with.", 16)
    has_token = serializers.BooleanField(read_only=True)
    has_webhook_secret = serializers.BooleanField(read_only=True)
    problems = serializers.ListField(child=serializers.CharField(), read_only=True)

    class Meta:
        model = SkillSource
        fields = (
            *("name", "url", "ref", "path", "publish", "interval_minutes"),
            *("token", "has_token", "webhook_secret", "has_webhook_secret"),
            *("synced_at", "commit", "problems", "error"),
        )

    def create(self, validated_data: dict[str, Any]) -> SkillSource:
        return self.update(SkillSource(), validated_data)

    def update(self, source: SkillSource, validated_data: dict[str, Any]) -> SkillSource:
        secrets = [validated_data.pop(name, None) for name in ("token", "webhook_secret")]
        try:
            source.set_secrets(validated_data.get("url", source.url), *secrets)
        except ValidationError as error:
            raise serializers.ValidationError({"token": error.messages}) from None
        for name, value in validated_data.items():
            setattr(source, name, value)
        sources.save_source(source)
        return source


class SyncReportSerializer(serializers.Serializer):
    commit = serializers.CharField()
    added = serializers.ListField(child=serializers.CharField())
    changed = serializers.ListField(child=serializers.CharField())
    clashing = serializers.ListField(child=serializers.CharField())
    switched_off = serializers.ListField(child=serializers.CharField())
    problems = ImportProblemSerializer(many=True)


class SkillSourceViewSet(viewsets.ModelViewSet[SkillSource]):
    """Git repositories that skills are synced from. Deleting one leaves its skills."""

    queryset = SkillSource.objects.all()
    serializer_class = SkillSourceSerializer
    lookup_field = "name"

    def perform_destroy(self, source: SkillSource) -> None:
        sources.delete_source(source)

    @extend_schema(request=None, responses=SyncReportSerializer)
    @action(["POST"], detail=True)
    def sync(self, request: Request, name: str) -> Response:
        """Sync now, and answer when that is done. A repository that cannot be read gives 422."""
        return Response(SyncReportSerializer(sources.sync_now(self.get_object())).data)


class WebhookView(APIView):
    authentication_classes = ()
    permission_classes = ()

    @extend_schema(request=None, responses={202: None})
    def post(self, request: Request, name: str) -> Response:
        """Queue a sync. It takes no key: the body is signed with the source's webhook secret."""
        source = SkillSource.objects.filter(name=name).first()
        if not source or not sources.accept_webhook(source, request.body, request.headers):
            raise exceptions.PermissionDenied("There is no such source, or the signature is wrong.")
        return Response(status=202)
