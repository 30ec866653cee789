"""/api/runs/: any key reads its own runs, and an administrator's key reads them all."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers, viewsets
from rest_framework.pagination import CursorPagination

from sotto_app.api.authentication import HasKey, caller_of
from sotto_app.core.messages import Json
from sotto_app.models import Run, RunSkill
from sotto_app.services.review.traces import steps_as_json


class StepSerializer(serializers.Serializer):
    position = serializers.IntegerField()
    branch = serializers.IntegerField()
    type = serializers.CharField()
    text = serializers.CharField(required=False)
    name = serializers.CharField(required=False)
    arguments = serializers.CharField(required=False)
    result = serializers.CharField(required=False)
    call_id = serializers.CharField(required=False)
    data = serializers.DictField()  # type: ignore[assignment]


class RunSkillSerializer(serializers.ModelSerializer):
    class Meta:
        model = RunSkill
        fields = ["name", "version"]


class RunSerializer(serializers.ModelSerializer):
    """Needs the request in its context, since what a key may see depends on the key."""

    skills = RunSkillSerializer(many=True)
    usage = serializers.DictField(source="usage.as_openai")
    steps = serializers.SerializerMethodField()

    class Meta:
        model = Run
        fields = [
            *("id", "created_at", "status", "error", "origin", "model", "strategy", "summary"),
            *("key", "end_user", "metadata", "conversation", "skills", "usage", "cost"),
            *("duration_ms", "steps"),
        ]

    @extend_schema_field(StepSerializer(many=True))
    def get_steps(self, run: Run) -> list[Json]:
        return steps_as_json(run, caller_of(self.context["request"]).hide_reasoning)


class NewestFirst(CursorPagination):
    ordering = "-id"
    page_size = 50


class RunViewSet(viewsets.ReadOnlyModelViewSet):
    queryset = Run.objects.none()
    serializer_class = RunSerializer
    permission_classes = [HasKey]
    pagination_class = NewestFirst

    def get_queryset(self) -> QuerySet[Run]:
        caller = caller_of(self.request)
        runs = Run.objects.prefetch_related("skills", "steps")
        return runs if caller.is_admin else runs.filter(key=caller.key_id)
