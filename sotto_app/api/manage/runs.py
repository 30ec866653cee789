"""/api/runs/: any key reads its own runs, and an administrator's key reads them all."""

from dataclasses import replace

from django.db.models import QuerySet
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import mixins, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.exceptions import PermissionDenied, ValidationError
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import remove_query_param, replace_query_param

from sotto_app.api.authentication import HasKey, caller_of
from sotto_app.core.messages import Json
from sotto_app.models import Rating, Run, RunSkill
from sotto_app.services.review import ratings
from sotto_app.services.review.filters import FilterForm, Filters
from sotto_app.services.review.finding import in_order, page_of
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


class RatingSerializer(serializers.ModelSerializer):
    class Meta:
        model = Rating
        fields = ["source", "author", "score", "note", "updated_at"]


class FeedbackSerializer(serializers.Serializer):
    score = serializers.IntegerField(
        min_value=1, max_value=5, allow_null=True, default=None, help_text="1 is bad, 5 is great."
    )
    note = serializers.CharField(max_length=ratings.LONGEST_NOTE, allow_blank=True, default="")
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
    usage = serializers.DictField(source="usage.as_openai")
    steps = serializers.SerializerMethodField()
    ratings = serializers.SerializerMethodField()

    class Meta:
        model = Run
        fields = [
            *("id", "created_at", "status", "error", "origin", "model", "strategy", "summary"),
            *("key", "end_user", "metadata", "conversation", "skills", "usage", "cost"),
            *("duration_ms", "ratings", "steps"),
        ]

    @extend_schema_field(StepSerializer(many=True))
    def get_steps(self, run: Run) -> list[Json]:
        return steps_as_json(run, caller_of(self.context["request"]).hide_reasoning)

    @extend_schema_field(RatingSerializer(many=True))
    def get_ratings(self, run: Run) -> list[Json]:
        """What reviewers say among themselves is not for an application."""
        is_admin = caller_of(self.context["request"]).is_admin
        shown = (r for r in run.ratings.all() if is_admin or r.source == Rating.Source.APPLICATION)
        return [RatingSerializer(rating).data for rating in shown]


class PageQuery(serializers.Serializer):
    page_size = serializers.IntegerField(min_value=1, max_value=500, default=50)
    before = serializers.UUIDField(required=False, help_text="Only runs older than this one.")
    after = serializers.UUIDField(required=False, help_text="Only runs newer than this one.")


class RunPageSerializer(serializers.Serializer):
    next = serializers.URLField(allow_null=True)
    previous = serializers.URLField(allow_null=True)
    results = RunSerializer(many=True)


class _OnePage(AutoSchema):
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
    schema = _OnePage()

    def get_queryset(self) -> QuerySet[Run]:
        caller = caller_of(self.request)
        runs = Run.objects.prefetch_related("skills", "steps", "ratings")
        return runs if caller.is_admin else runs.filter(key=caller.key_id)

    @extend_schema(
        operation_id="runs_list", parameters=[PageQuery, *FILTERS], responses=RunPageSerializer
    )
    def list(self, request: Request) -> Response:
        query = PageQuery(data=request.query_params)
        query.is_valid(raise_exception=True)
        before, after = (query.validated_data.get(name) for name in ("before", "after"))
        page = page_of(
            _filters(request), query.validated_data["page_size"], after or before, bool(after)
        )
        url = remove_query_param(
            remove_query_param(request.build_absolute_uri(), "before"), "after"
        )
        runs = in_order(self.get_queryset(), page.ids)
        return Response(
            {
                "next": page.older_than
                and replace_query_param(url, "before", str(page.older_than)),
                "previous": page.newer_than
                and replace_query_param(url, "after", str(page.newer_than)),
                "results": self.get_serializer(runs, many=True).data,
            }
        )

    @extend_schema(request=FeedbackSerializer, responses={201: RatingSerializer})
    @action(detail=True, methods=["post"])
    def feedback(self, request: Request, pk: str) -> Response:
        """What a user thought of the reply. A user's later feedback replaces their earlier."""
        run, given = self.get_object(), FeedbackSerializer(data=request.data)
        given.is_valid(raise_exception=True)
        rating = ratings.record_feedback(run, **given.validated_data)
        return Response(RatingSerializer(rating).data, 201)


def _filters(request: Request) -> Filters:
    caller, form = caller_of(request), FilterForm(request.query_params)
    if not form.is_valid():
        raise ValidationError({name: list(map(str, why)) for name, why in form.errors.items()})
    filters = form.filters()
    if filters.q and caller.hide_reasoning:
        raise PermissionDenied("This key may not search, since a search would reveal reasoning.")
    if not caller.is_admin and filters.key not in (None, caller.key_id):
        raise PermissionDenied("This key sees only its own runs.")
    return filters if caller.is_admin else replace(filters, key=caller.key_id)
