"""What `/api/skills/` reads and writes."""

from typing import Any

from rest_framework import serializers

from sotto_app.models import ApiKey, Skill
from sotto_app.services.skills.importing import Report
from sotto_app.services.skills.trials import SHOWN

MOST_ITEMS = 5_000


class Text(serializers.CharField):
    """DRF would take a number for its digits, and hide the client's slip."""

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return super().to_internal_value(data)


class Texts(serializers.ListField):
    child = Text(allow_blank=True)

    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, max_length=MOST_ITEMS, **options)

    def to_internal_value(self, data: Any) -> list[str]:
        if isinstance(data, list) and len(data) > MOST_ITEMS:
            self.fail("max_length", max_length=MOST_ITEMS)
        return super().to_internal_value(data)


class Keywords(Texts):
    def to_internal_value(self, data: Any) -> list[str]:
        return super().to_internal_value(data.split(",") if isinstance(data, str) else data)


class SkillSerializer(serializers.Serializer):
    name = Text(max_length=255)
    description = Text(required=False, allow_blank=True)
    body = Text(required=False, allow_blank=True)
    keywords = Keywords()
    examples = Texts()
    counter_examples = Texts()
    version = serializers.IntegerField(
        source="number",
        required=False,
        allow_null=True,
        help_text="Send it to have the write refused with 409 if the skill has changed since.",
    )
    enabled = serializers.BooleanField(required=False)
    always_on = serializers.BooleanField(required=False)
    by_name_only = serializers.BooleanField(required=False)
    only_models = Texts(help_text="Model names, with * as a wildcard. Empty allows all.")
    only_keys = serializers.ListField(
        child=serializers.IntegerField(),
        required=False,
        max_length=MOST_ITEMS,
        help_text="The ids of API keys. Empty allows all.",
    )
    frontmatter = serializers.DictField(required=False, help_text="Further SKILL.md keys.")
    files = serializers.ListField(child=serializers.CharField(), read_only=True)
    draft = serializers.BooleanField(read_only=True, help_text="It has never been published.")
    author = serializers.CharField(read_only=True)
    updated_at = serializers.DateTimeField(source="created_at", read_only=True)

    def to_representation(self, instance: Skill) -> dict[str, Any]:
        return super().to_representation(instance.in_force)

    def validate_only_keys(self, ids: list[int]) -> list[int]:
        had = self.instance.in_force.only_keys if self.instance else []
        if unknown := set(ids) - {*had, *ApiKey.objects.values_list("pk", flat=True)}:
            raise serializers.ValidationError(f"There is no API key with the id {min(unknown)}.")
        return ids


class AnyText(serializers.CharField):
    """A request as a client would send it, which may hold NUL or half a surrogate pair."""

    def run_validators(self, value: Any) -> None:
        pass


class SkillQuerySerializer(serializers.Serializer):
    text = AnyText(allow_blank=True, trim_whitespace=False)
    model = Text(required=False, max_length=200, help_text="Leave out what this model cannot have.")
    limit = serializers.IntegerField(min_value=1, max_value=100, default=SHOWN)


class SkillMatchSerializer(serializers.Serializer):
    name = serializers.CharField(source="skill.name")
    version = serializers.IntegerField(source="skill.version")
    score = serializers.FloatField()
    fired = serializers.BooleanField()
    reason = serializers.CharField()


class SkillTrialSerializer(serializers.Serializer):
    matcher = serializers.ChoiceField(["words", "hybrid"])
    results = SkillMatchSerializer(source="matches", many=True)


class ImportProblemSerializer(serializers.Serializer):
    path = serializers.CharField()
    line = serializers.IntegerField(allow_null=True)
    message = serializers.CharField()
    refused = serializers.BooleanField(help_text="False for a warning.")


class ImportReportSerializer(serializers.Serializer):
    added = serializers.ListField(child=serializers.CharField())
    changed = serializers.ListField(child=serializers.CharField())
    unchanged = serializers.ListField(child=serializers.CharField())
    problems = ImportProblemSerializer(many=True)

    def to_representation(self, instance: Report) -> dict[str, Any]:
        names = {action: instance.names(action) for action in ("added", "changed", "unchanged")}
        return super().to_representation(names | {"problems": instance.problems})


class ImportOptionsSerializer(serializers.Serializer):
    preview = serializers.BooleanField(default=False, help_text="Only say what would happen.")
