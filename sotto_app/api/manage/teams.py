"""/api/teams/: teams, their members and their budgets."""

from django.contrib.auth.models import User
from django.db.models import ProtectedError
from rest_framework import serializers, viewsets

from sotto_app.api.manage.base import StrictSerializer
from sotto_app.api.manage.keys import make_patterns_field
from sotto_app.core.errors import RequestError
from sotto_app.models import Team
from sotto_app.services.access.budgets import Payer, load_spending


class TeamSerializer(StrictSerializer[Team], serializers.ModelSerializer[Team]):
    members = serializers.SlugRelatedField(
        "username", queryset=User.objects.all(), many=True, required=False
    )
    allowed_models = make_patterns_field("Model names, with * as a wildcard. Empty allows all.")
    spent_this_month = serializers.SerializerMethodField(help_text="US dollars.")

    class Meta:
        model = Team
        fields = (
            *("id", "name", "members", "monthly_budget", "spent_this_month", "allowed_models"),
            "mask_personal_data",
            "second_person_publishes",
        )

    def get_spent_this_month(self, team: Team) -> float:
        return load_spending(Payer(team_id=team.pk))


class TeamViewSet(viewsets.ModelViewSet[Team]):
    """Teams. A team that still owns something cannot be deleted."""

    queryset = Team.objects.prefetch_related("members")
    serializer_class = TeamSerializer
    lookup_field = "name"
    lookup_value_regex = ".+"

    def perform_destroy(self, team: Team) -> None:
        try:
            team.delete()
        except ProtectedError as error:
            kinds = sorted({str(row._meta.verbose_name_plural) for row in error.protected_objects})
            message = f"The team still has {' and '.join(kinds)}. Move them to another team first."
            raise RequestError(message, 409) from None
