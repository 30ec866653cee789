"""/api/runs/: any key reads its own runs, and an administrator's key reads them all."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import generics, mixins, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.exceptions import PermissionDenied, ValidationError
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import remove_query_param, replace_query_param

from sotto_app.api.authentication import HasKey, get_caller
from sotto_app.api.manage.base import StrictSerializer
from sotto_app.api.middleware import download
from sotto_app.core.fields import parse_run_id
from sotto_app.core.messages import Json
from sotto_app.models import JudgeScore, Rating, Run, RunFile, RunSkill
from sotto_app.models.review import MAX_NOTE_LENGTH
from sotto_app.services.access.visibility import visible_to
from sotto_app.services.review.exports import serialize_judge_scores, serialize_steps
from sotto_app.services.review.search import FilterForm, Filters, find_page, load_in_order
from sotto_app.services.runs.background import lock_run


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


class RatingSerializer(serializers.ModelSerializer):
    class Meta:
        model = Rating
        fields = ["source", "author", "score", "note", "updated_at"]


class JudgeScoreSerializer(serializers.Serializer):
    """A model's score. People's are in `ratings`."""

    judge = serializers.CharField()
    judge_version = serializers.IntegerField()
    status = serializers.CharField(help_text=", ".join(JudgeScore.Status.values))
    score = serializers.IntegerField(allow_null=True, help_text="1 is bad, 5 is great.")
    reason = serializers.CharField(help_text="For the score, or for having none.")


class RunFileSerializer(serializers.ModelSerializer):
    class Meta:
        model = RunFile
        fields = ["name", "size"]


class FeedbackSerializer(StrictSerializer[Json]):
    score = serializers.IntegerField(
        min_value=1, max_value=5, allow_null=True, default=None, help_text="1 is bad, 5 is great."
    )
    note = serializers.CharField(max_length=MAX_NOTE_LENGTH, allow_blank=True, default="")
    end_user = serializers.CharField(
        max_length=256, allow_null=True, default=None, help_text="By default, the run's own."
    )

    def validate(self, given: Json) -> Json:
        if given["score"] is None and not given["note"]:
            raise ValidationError("Send a score from 1 to 5, a note, or both.")
        return given


class RunSerializer(serializers.ModelSerializer):
    """Needs the request in its context, since what a key may see depends on the key."""

    skills = RunSkillSerializer(many=True)
    skill_warning = serializers.CharField(
        source="plan.skill_warning",
        required=False,
        help_text="Why matching may have missed a skill, if it may.",
    )
    left_out = serializers.ListField(
        source="details.left_out",
        required=False,
        child=serializers.CharField(),
        help_text="The request's tools, blocks and fields that the model was not given, if any.",
    )
    session = serializers.CharField()
    usage = serializers.DictField(source="usage.as_openai")
    steps = serializers.SerializerMethodField()
    ratings = serializers.SerializerMethodField()
    judge_scores = serializers.SerializerMethodField()

    class Meta:
        model = Run
        fields = [
            *("id", "created_at", "status", "error", "origin", "model", "strategy", "summary"),
            *("key", "end_user", "metadata", "conversation", "session", "skills", "usage", "cost"),
            *("skill_warning", "duration_ms", "ratings", "judge_scores", "left_out", "steps"),
        ]

    @extend_schema_field(StepSerializer(many=True))
    def get_steps(self, run: Run) -> list[Json]:
        return serialize_steps(run, get_caller(self.context["request"]).hide_reasoning)

    @extend_schema_field(RatingSerializer(many=True))
    def get_ratings(self, run: Run) -> list[Json]:
        """Return the ratings. Only an administrator's key reads those of reviewers."""
        is_admin = get_caller(self.context["request"]).is_admin
        shown = (r for r in run.ratings.all() if is_admin or r.source == Rating.Source.APPLICATION)
        return [RatingSerializer(rating).data for rating in shown]

    @extend_schema_field(JudgeScoreSerializer(many=True))
    def get_judge_scores(self, run: Run) -> list[Json]:
        """Return the scores that models gave. Only an administrator's key reads them."""
        if not get_caller(self.context["request"]).is_admin:
            return []
        return serialize_judge_scores(run)


class RunIdField(serializers.UUIDField):
    def to_internal_value(self, data: Any) -> UUID:
        try:
            return parse_run_id(str(data))
        except ValueError:
            self.fail("invalid", value=data)


class PageQuery(serializers.Serializer):
    page_size = serializers.IntegerField(min_value=1, max_value=500, default=50)
    before = RunIdField(required=False, help_text="Only runs older than this one.")
    after = RunIdField(required=False, help_text="Only runs newer than this one.")


class RunPageSerializer(serializers.Serializer):
    next = serializers.URLField(allow_null=True)
    previous = serializers.URLField(allow_null=True)
    results = RunSerializer(many=True)


class PageSchema(AutoSchema):
    """`list` is described as the page that it returns, and not as a list of pages."""

    def _is_list_view(self, serializer: object = None) -> bool:
        return False


FILTERS = [
    OpenApiParameter(
        "search" if name == "q" else name, description=str(field.help_text or field.label or "")
    )
    for name, field in FilterForm.base_fields.items()
]


class RunViewSet(mixins.RetrieveModelMixin, viewsets.GenericViewSet):
    queryset = Run.objects.none()
    serializer_class = RunSerializer
    permission_classes = [HasKey]
    schema = PageSchema()

    def get_object(self) -> Run:
        with suppress(ValueError):  # The lookup then answers with 404.
            self.kwargs["pk"] = parse_run_id(self.kwargs["pk"])
        run: Run = super().get_object()
        return run

    def get_queryset(self) -> QuerySet[Run]:
        runs = Run.objects.prefetch_related("skills", "steps", "ratings", "judge_scores__judge")
        return visible_to(runs, get_caller(self.request))

    @extend_schema(
        operation_id="runs_list", parameters=[PageQuery, *FILTERS], responses=RunPageSerializer
    )
    def list(self, request: Request) -> Response:
        query = PageQuery(data=request.query_params)
        query.is_valid(raise_exception=True)
        before, after = (query.validated_data.get(name) for name in ("before", "after"))
        size = query.validated_data["page_size"]
        page = find_page(
            self.get_queryset(), _read_filters(request), size, after or before, bool(after)
        )
        runs = load_in_order(self.get_queryset(), page.ids)
        return Response(
            {
                "next": _build_page_url(request, "before", page.older_than),
                "previous": _build_page_url(request, "after", page.newer_than),
                "results": self.get_serializer(runs, many=True).data,
            }
        )

    @extend_schema(request=FeedbackSerializer, responses={201: RatingSerializer})
    @action(detail=True, methods=["post"])
    def feedback(self, request: Request, pk: str) -> Response:
        """Record what a user thought of the reply, in place of their earlier feedback."""
        run, given = self.get_object(), FeedbackSerializer(data=request.data)
        given.is_valid(raise_exception=True)
        if run.is_masked:
            from sotto_app.services.traces.masking import mask_text

            given.validated_data["note"] = mask_text(given.validated_data["note"])
        with transaction.atomic():
            rating = Rating.objects.record_feedback(lock_run(run.id), **given.validated_data)
        return Response(RatingSerializer(rating).data, 201)


class RunFilesView(generics.ListAPIView):
    """List the files that the run's scripts wrote."""

    queryset = RunFile.objects.none()
    serializer_class = RunFileSerializer
    permission_classes = [HasKey]

    def get_queryset(self) -> QuerySet[RunFile]:
        runs = visible_to(Run.objects.only("id"), get_caller(self.request))
        return get_object_or_404(runs, pk=self.kwargs["id"]).readable_files


class RunFileView(RunFilesView):
    """Download a file that one of the run's scripts wrote."""

    pagination_class = None

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        return super().perform_content_negotiation(request, force=True)

    @extend_schema(
        operation_id="runs_files_download",
        responses={(200, "application/octet-stream"): OpenApiTypes.BINARY},
    )
    def get(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        file = get_object_or_404(self.get_queryset(), name=kwargs["name"])
        return download(bytes(file.data), file.name)


def _build_page_url(request: Request, side: str, run_id: UUID | None) -> str | None:
    if run_id is None:
        return None
    url = remove_query_param(remove_query_param(request.build_absolute_uri(), "before"), "after")
    return replace_query_param(url, side, str(run_id))


def _read_filters(request: Request) -> Filters:
    caller, form = get_caller(request), FilterForm(request.query_params)
    if not form.is_valid():
        raise ValidationError({name: list(map(str, why)) for name, why in form.errors.items()})
    filters = form.to_filters()
    if filters.q and caller.hide_reasoning:
        raise PermissionDenied("This key may not search, since a search would reveal reasoning.")
    if not caller.is_admin and filters.key not in (None, caller.key_id):
        raise PermissionDenied("This key sees only its own runs.")
    if not caller.is_admin and (filters.judge_score or filters.judge is not None):
        raise PermissionDenied("Only an administrator's key reads the scores of judges.")
    return filters
