"""/api/test-sets/, /api/cases/ and /api/evaluations/."""

from typing import Any

from django.db.models import Count, QuerySet
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_view
from rest_framework import mixins, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from sotto_app.api.authentication import get_caller
from sotto_app.api.manage.base import StrictSerializer
from sotto_app.api.manage.keys import make_team_field
from sotto_app.api.manage.tools import NameField
from sotto_app.api.manage.upstreams import AtomicSerializer
from sotto_app.core.thinking import EFFORTS, MAX_SAMPLES, list_modes
from sotto_app.models import Case, Evaluation, TestSet, Trial
from sotto_app.services.evaluations import trials
from sotto_app.services.evaluations.case_files import (
    UnreadableCases,
    parse_conversation,
    read_cases,
)
from sotto_app.services.evaluations.cases import add_cases
from sotto_app.services.evaluations.checks import validate_expected
from sotto_app.services.evaluations.report import build_report, count_progress

ID = "[0-9]{1,18}"


class TestSetSerializer(AtomicSerializer[TestSet]):
    team = make_team_field()
    case_count = serializers.IntegerField(read_only=True, default=0)

    class Meta:
        model = TestSet
        fields = ("id", "name", "description", "team", "case_count", "created_at")


class ImportedCasesSerializer(serializers.Serializer[Any]):
    added = serializers.IntegerField()
    known = serializers.IntegerField(help_text="Cases that the set had already.")
    skipped = serializers.IntegerField(help_text="Exported runs that give nothing to expect.")


class TestSetViewSet(viewsets.ModelViewSet[TestSet]):
    """Test sets. Deleting one deletes its cases, and keeps its evaluations."""

    queryset = TestSet.objects.annotate(case_count=Count("cases")).order_by("name")
    serializer_class = TestSetSerializer
    lookup_value_regex = ID

    @extend_schema(request={"*/*": OpenApiTypes.BINARY}, responses=ImportedCasesSerializer)
    @action(["POST"], detail=True, url_path="import")
    def import_cases(self, request: Request, pk: str) -> Response:
        """Add the cases of the CSV or JSON Lines file that is the request's body."""
        test_set = self.get_object()
        try:
            file = read_cases(request.body)
        except UnreadableCases as error:
            raise serializers.ValidationError({"file": list(error.problems)}) from None
        added = add_cases(test_set, file.cases)
        return Response({"added": added, "known": len(file.cases) - added, "skipped": file.skipped})


class CaseSerializer(AtomicSerializer[Case]):
    test_set = NameField("name", queryset=TestSet.objects.all())
    messages = serializers.ListField(child=serializers.DictField(), allow_empty=False)
    check = serializers.ChoiceField(Case.Check.choices, source="check_kind", required=False)
    source_run = serializers.UUIDField(source="source_run_id", read_only=True, allow_null=True)

    class Meta:
        model = Case
        fields = ("id", "test_set", "messages", "check", "expected", "source_run")

    def validate_messages(self, messages: Any) -> Any:
        if self.instance and messages == self.instance.messages:
            return messages  # A saved run's may have more than a client can send.
        try:
            return parse_conversation(messages)
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from None

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        case = self.instance or Case()
        try:
            validate_expected(
                attrs.get("check_kind", case.check_kind), attrs.get("expected", case.expected)
            )
        except ValueError as error:
            raise serializers.ValidationError({"expected": [str(error)]}) from None
        return attrs


@extend_schema_view(list=extend_schema(parameters=[OpenApiParameter("test_set", str)]))
class CaseViewSet(viewsets.ModelViewSet[Case]):
    """Test cases. `test_set` is a set's name."""

    queryset = Case.objects.select_related("test_set")
    serializer_class = CaseSerializer
    lookup_value_regex = ID

    def filter_queryset(self, cases: QuerySet[Any]) -> QuerySet[Any]:
        return _filter_by_set(cases, self.request)


def _filter_by_set(rows: QuerySet[Any], request: Request) -> QuerySet[Any]:
    if name := request.query_params.get("test_set"):
        return rows.filter(test_set__name=serializers.CharField().run_validation(name))
    return rows


def _make_list_field(child: serializers.Field[Any, Any, Any, Any], **options: Any) -> Any:
    return serializers.ListField(child=child, max_length=trials.MAX_VARIANTS, **options)


class NewEvaluationSerializer(StrictSerializer[Any]):
    test_set = NameField("name", queryset=TestSet.objects.all())
    models = _make_list_field(serializers.CharField(), allow_empty=False)
    efforts = _make_list_field(serializers.ChoiceField(EFFORTS), default=())
    skills = _make_list_field(
        serializers.CharField(), default=(), help_text="Each is none, auto, or a,b@2."
    )
    samples = _make_list_field(
        serializers.IntegerField(min_value=1, max_value=MAX_SAMPLES), default=()
    )
    mode = serializers.ChoiceField(list_modes(), default="")
    plain = serializers.BooleanField(default=False)
    judge = serializers.CharField(default="", allow_blank=True)
    temperature = serializers.FloatField(required=False, min_value=0, max_value=2)
    max_tokens = serializers.IntegerField(required=False, min_value=1, max_value=10**9)
    concurrency = serializers.IntegerField(default=trials.DEFAULT_CONCURRENCY)
    spending_cap = serializers.FloatField(default=None, allow_null=True, help_text="US dollars.")

    def create(self, data: dict[str, Any]) -> Evaluation:
        choices = (data[name] for name in ("efforts", "skills", "samples", "mode", "plain"))
        design = trials.Design(
            data["test_set"].name,
            list(data["test_set"].cases.all()),
            trials.combine_variants(data["models"], *choices),
            data["test_set"],
            {name: data[name] for name in ("temperature", "max_tokens") if name in data},
            data["judge"],
            data["concurrency"],
            get_caller(self.context["request"]).user_id,
            data["spending_cap"],
        )
        return trials.start_evaluation(design)


class ScoreSerializer(serializers.Serializer[Any]):
    letter = serializers.CharField()
    name = serializers.CharField(source="label")
    passed = serializers.IntegerField()
    total = serializers.IntegerField(help_text="The runs that have ended, errors included.")
    error_count = serializers.IntegerField(source="errors")
    rate = serializers.FloatField(allow_null=True, help_text="From 0 to 1.")
    interval = serializers.ListField(child=serializers.FloatField())
    tokens = serializers.FloatField(allow_null=True)
    cost = serializers.FloatField(allow_null=True)
    seconds = serializers.FloatField(allow_null=True)


class DifferenceSerializer(serializers.Serializer[Any]):
    letter = serializers.CharField(source="score.letter")
    pairs = serializers.IntegerField()
    better = serializers.IntegerField()
    worse = serializers.IntegerField()
    p = serializers.FloatField()
    is_regression = serializers.BooleanField()
    finding = serializers.CharField()


class ReportSerializer(serializers.Serializer[Any]):
    variants = ScoreSerializer(source="scores", many=True)
    differences = DifferenceSerializer(many=True)
    has_regression = serializers.BooleanField(help_text="A variant is worse than the first.")
    notes = serializers.ListField(child=serializers.CharField())


class EvaluationSerializer(serializers.ModelSerializer[Evaluation]):
    test_set: Any = serializers.SlugRelatedField("name", read_only=True, allow_null=True)

    class Meta:
        model = Evaluation
        fields: tuple[str, ...] = ("id", "name", "test_set", "status", "created_at")


class EvaluationDetailSerializer(EvaluationSerializer):
    runs_done = serializers.IntegerField()
    runs_total = serializers.IntegerField()
    spent = serializers.FloatField(allow_null=True, help_text="US dollars. Null without a cap.")
    report = ReportSerializer(allow_null=True, help_text="Null while it is queued or running.")

    class Meta(EvaluationSerializer.Meta):
        fields = (
            *EvaluationSerializer.Meta.fields,
            "runs_done",
            "runs_total",
            "spending_cap",
            "spent",
            "report",
        )

    def to_representation(self, evaluation: Any) -> dict[str, Any]:
        evaluation.runs_done, evaluation.runs_total = count_progress(evaluation)
        evaluation.report = None
        if evaluation.status not in (Evaluation.Status.QUEUED, Evaluation.Status.RUNNING):
            evaluation.report = build_report(evaluation)
        shown = super().to_representation(evaluation)
        if evaluation.spending_cap is None:
            shown["spent"] = None
        return shown


class TrialSerializer(serializers.ModelSerializer[Trial]):
    class Meta:
        model = Trial
        fields = ("case", "variant", "verdict", "reason", "answer", "run_id", "judge_run_id")


@extend_schema_view(list=extend_schema(parameters=[OpenApiParameter("test_set", str)]))
class EvaluationViewSet(mixins.DestroyModelMixin, viewsets.ReadOnlyModelViewSet[Evaluation]):
    """Evaluations, newest first. A worker runs them."""

    queryset = Evaluation.objects.select_related("test_set").defer("cases")
    lookup_value_regex = ID

    def filter_queryset(self, evaluations: QuerySet[Any]) -> QuerySet[Any]:
        return _filter_by_set(evaluations, self.request)

    def get_serializer_class(self) -> type[EvaluationSerializer]:
        return EvaluationSerializer if self.action == "list" else EvaluationDetailSerializer

    @extend_schema(request=NewEvaluationSerializer, responses={201: EvaluationDetailSerializer})
    def create(self, request: Request) -> Response:
        """Start an evaluation of every combination of the options."""
        form = NewEvaluationSerializer(data=request.data, context={"request": request})
        form.is_valid(raise_exception=True)
        return Response(EvaluationDetailSerializer(form.save()).data, status=201)

    def perform_destroy(self, evaluation: Evaluation) -> None:
        trials.cancel_evaluation(evaluation)
        evaluation.delete()

    @extend_schema(request=None)
    @action(["POST"], detail=True)
    def cancel(self, request: Request, pk: str) -> Response:
        trials.cancel_evaluation(self.get_object())
        return Response(EvaluationDetailSerializer(self.get_object()).data)

    @extend_schema(
        parameters=[OpenApiParameter("verdict", str, enum=Trial.Verdict.values)],
        responses=TrialSerializer(many=True),
    )
    @action(["GET"], detail=True, url_path="trials")
    def list_trials(self, request: Request, pk: str) -> Response:
        """List each case under each variant. Both are positions, from 0."""
        found: Any = self.get_object().trials.all()
        if verdict := request.query_params.get("verdict"):
            found = found.filter(
                verdict=serializers.ChoiceField(Trial.Verdict.values).run_validation(verdict)
            )
        page: Any = self.paginate_queryset(found)
        return self.get_paginated_response(TrialSerializer(page, many=True).data)
