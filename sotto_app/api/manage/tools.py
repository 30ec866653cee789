"""/api/tools/: HTTP tools are defined here, and those of any kind are flagged and attached."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from rest_framework import serializers, viewsets

from sotto_app.api.manage.base import StrictSerializer
from sotto_app.models import Model, Skill, Tool
from sotto_app.models.tools import clean_secret_headers, validate_parameters
from sotto_app.services.tools.registry import list_kind_choices

DEFINITION_FIELDS = ("description", "parameters", "url", "headers")


class NameField(serializers.SlugRelatedField[Any]):
    def to_internal_value(self, data: Any) -> Any:
        """Look up a row by name, first refusing a name with NUL or half a surrogate pair.

        A database would refuse such a name even in a query.
        """
        return super().to_internal_value(serializers.CharField().run_validation(data))


class ToolSerializer(StrictSerializer[Tool], serializers.ModelSerializer[Tool]):
    parameters = serializers.DictField(
        required=False, validators=[validate_parameters], help_text="A JSON Schema."
    )
    headers = serializers.DictField(
        child=serializers.CharField(),
        write_only=True,
        required=False,
        help_text="Secret headers. They replace the saved ones, and `{}` removes those.",
    )
    header_names = serializers.ListField(child=serializers.CharField(), read_only=True)
    server: Any = serializers.SlugRelatedField("name", read_only=True, allow_null=True)
    skills = NameField("name", many=True, required=False, queryset=Skill.objects.all())
    models = NameField(
        "name", source="offered_by", many=True, required=False, queryset=Model.objects.all()
    )

    class Meta:
        model = Tool
        fields = (
            *("name", "kind", *DEFINITION_FIELDS, "header_names", "server", "withdrawn", "enabled"),
            *("read_only", "retry_safe", "needs_approval", "timeout_seconds", "skills", "models"),
        )

    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        fields["kind"] = serializers.ChoiceField(list_kind_choices(), read_only=True)
        if isinstance(self.instance, Tool) and self.instance.is_declared:
            fields["url"] = serializers.CharField(required=False, allow_blank=True)
        return fields

    def validate_headers(self, given: dict[str, str]) -> dict[str, str]:
        return clean_secret_headers(list(given.items()))

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if self.instance and self.instance.is_declared:
            _refuse_redefinition(self.instance, attrs)
        if self.instance and "headers" not in attrs:
            try:
                self.instance.check_headers_destination(attrs.get("url", self.instance.url))
            except ValidationError as error:
                raise serializers.ValidationError({"headers": error.messages}) from None
        return attrs

    def save(self, **kwargs: Any) -> Tool:
        headers = self.validated_data.pop("headers", None)
        self.instance = self.instance or Tool()
        if headers is not None:
            self.instance.set_headers(headers)
        try:
            with transaction.atomic():
                return super().save(**kwargs)
        except IntegrityError:  # Another request took the name after it was checked.
            raise serializers.ValidationError({"name": ["A tool has this name."]}) from None


def _refuse_redefinition(tool: Tool, given: dict[str, Any]) -> None:
    """Raise ValidationError if the request changes the definition of a declared tool."""
    for name in DEFINITION_FIELDS:
        if name in given and given[name] != getattr(tool, name, {}):
            raise serializers.ValidationError({name: ["Only an HTTP tool is defined here."]})


class ToolViewSet(viewsets.ModelViewSet[Tool]):
    """Server-side tools. Those that are created here are HTTP tools."""

    queryset = Tool.objects.select_related("server").prefetch_related("skills", "offered_by")
    serializer_class = ToolSerializer
    lookup_field = "name"
    lookup_value_regex = "[a-zA-Z0-9_-]+"
