"""/api/judges/: models that score live runs. Their scores are in each run's `judge_scores`."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from sotto_app.api.manage.base import StrictSerializer
from sotto_app.api.manage.keys import make_patterns_field, make_team_field
from sotto_app.models import Judge
from sotto_app.services.review import scores


class JudgeSerializer(StrictSerializer[Judge], serializers.ModelSerializer[Judge]):
    team = make_team_field(help_text="It sees only this team's runs, or else those of no team.")
    only_models = make_patterns_field("Model names, with * as a wildcard. Empty means any.")
    only_keys = make_patterns_field("Names of API keys, likewise.")
    only_skills = make_patterns_field("Names of skills, of which one must have fired.")
    spent_this_month = serializers.SerializerMethodField(help_text="US dollars.")

    class Meta:
        model = Judge
        fields = (
            *("id", "name", "team", "enabled", "rubric", "model", "version", "sample_percent"),
            *("only_models", "only_keys", "only_skills", "only_metadata"),
            *("monthly_budget", "spent_this_month"),
        )

    def get_spent_this_month(self, judge: Judge) -> float:
        return scores.load_judge_spending(judge)


class JudgeFiguresSerializer(serializers.Serializer):
    statuses = serializers.DictField(
        child=serializers.IntegerField(), help_text="How many stored runs have each status."
    )
    recent_scores = serializers.IntegerField(source="recent.total")
    recent_mean = serializers.FloatField(source="recent.mean", allow_null=True)
    recent_low = serializers.IntegerField(source="recent.low", help_text="Scores of 1 or 2.")
    ratings_compared = serializers.IntegerField(
        source="agreement.compared", help_text="People's ratings of runs that it scored."
    )
    ratings_agreed = serializers.IntegerField(source="agreement.agreed")


class JudgeViewSet(viewsets.ModelViewSet[Judge]):
    """Judges. Deleting one deletes its scores."""

    queryset = Judge.objects.select_related("team")
    serializer_class = JudgeSerializer

    @extend_schema(responses=JudgeFiguresSerializer)
    @action(detail=True)
    def figures(self, request: Request, pk: str) -> Response:
        """Return what the judge has scored, and how often it agrees with people."""
        return Response(JudgeFiguresSerializer(scores.load_judge_figures(self.get_object())).data)
