"""`/api/skills/`: editing, matching, import and export."""

from dataclasses import replace
from typing import Any

from django.conf import settings
from django.db import transaction
from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import exceptions, serializers, status, viewsets
from rest_framework.decorators import action
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sotto_app.api.authentication import get_caller
from sotto_app.api.bodies import build_size_error
from sotto_app.api.manage.base import StrictSerializer
from sotto_app.api.manage.keys import make_team_field
from sotto_app.core.codec import make_storable
from sotto_app.models import ApiKey, Skill, SkillVersion
from sotto_app.services.improvements.jobs import list_quotes
from sotto_app.services.skills import editing, scripts, transfer
from sotto_app.services.skills.editing import Invalid
from sotto_app.services.skills.transfer import Report, UnknownSkills, export_versions, find_versions
from sotto_app.services.skills.trials import DEFAULT_LIMIT, try_request
from sotto_app.services.tools.registration import register_declared
from sotto_app.services.tools.scripts import SCRIPT_KIND
from sotto_app.skills.export import export_zip

MAX_ITEMS = 5_000


class Text(serializers.CharField):
    """DRF would take a number for its digits, and hide the client's slip."""

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return super().to_internal_value(data)


class Texts(serializers.ListField):
    child = Text(allow_blank=True)

    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, max_length=MAX_ITEMS, **options)

    def to_internal_value(self, data: Any) -> list[str]:
        if isinstance(data, list) and len(data) > MAX_ITEMS:
            self.fail("max_length", max_length=MAX_ITEMS)
        return super().to_internal_value(data)


class Keywords(Texts):
    def to_internal_value(self, data: Any) -> list[str]:
        return super().to_internal_value(data.split(",") if isinstance(data, str) else data)


class SkillSerializer(StrictSerializer[Any]):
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
        max_length=MAX_ITEMS,
        help_text="The ids of API keys. Empty allows all.",
    )
    public = serializers.BooleanField(
        required=False, help_text="True puts it in the catalogue for anyone, without a key."
    )
    frontmatter = serializers.DictField(required=False, help_text="Further SKILL.md keys.")
    files = serializers.ListField(child=serializers.CharField(), read_only=True)
    scripts_enabled = serializers.BooleanField(
        required=False, help_text="True lets the scripts run, until an attached file changes."
    )
    draft = serializers.BooleanField(
        required=False, help_text="True saves a draft, and leaves the live version as it is."
    )
    draft_version = serializers.IntegerField(
        source="skill.draft.number", read_only=True, allow_null=True, help_text="A waiting draft's."
    )
    quotes = serializers.SerializerMethodField(
        help_text="In a draft, the users' words that an improvement copied into the body."
    )
    team = make_team_field(source="skill.team", help_text="Null is everyone.")
    author = serializers.CharField(read_only=True)
    commit = serializers.CharField(read_only=True, help_text="Of a version that came from git.")
    updated_at = serializers.DateTimeField(source="created_at", read_only=True)

    def to_representation(self, instance: Skill) -> dict[str, Any]:
        version = instance.current
        if instance.draft and self.context.get("show_draft"):
            version = instance.draft
        version.skill = instance  # This saves a query for each skill of a list.
        return super().to_representation(version)

    def get_quotes(self, version: SkillVersion) -> list[str]:
        if not version.draft:
            return []
        return list_quotes(version.skill, version.body)

    def validate_only_keys(self, ids: list[int]) -> list[int]:
        stored = (self.instance.live, self.instance.draft) if self.instance else ()
        had = [pk for version in stored if version for pk in version.only_keys]
        if unknown := set(ids) - {*had, *ApiKey.objects.values_list("pk", flat=True)}:
            raise serializers.ValidationError(f"There is no API key with the id {min(unknown)}.")
        return ids


class AnyText(serializers.CharField):
    """A request as a client would send it, which may hold NUL or half a surrogate pair."""

    def run_validators(self, value: Any) -> None:
        pass


class SkillQuerySerializer(StrictSerializer[Any]):
    text = AnyText(allow_blank=True, trim_whitespace=False)
    model = Text(required=False, max_length=200, help_text="Leave out what this model cannot have.")
    limit = serializers.IntegerField(min_value=1, max_value=100, default=DEFAULT_LIMIT)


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


class ImportOptionsSerializer(StrictSerializer[Any]):
    preview = serializers.BooleanField(default=False, help_text="Only say what would happen.")


_UPLOADS = {
    "application/zip": OpenApiTypes.BINARY,
    "text/markdown": OpenApiTypes.BINARY,
    "multipart/form-data": {
        "type": "object",
        "properties": {"file": {"type": "string", "format": "binary"}},
    },
}


class ReadOptionsSerializer(serializers.Serializer):
    draft = serializers.BooleanField(default=False, help_text="Read the draft, if there is one.")


class DeleteOptionsSerializer(serializers.Serializer):
    version = serializers.IntegerField(
        required=False, help_text="Refuse with 409 if the skill has a later version or draft."
    )


class SkillViewSet(viewsets.ModelViewSet):
    """A write is published at once unless it says `draft`. Fields not sent keep their values."""

    queryset = Skill.objects.select_related("live", "draft")
    serializer_class = SkillSerializer
    lookup_field = "name"
    lookup_value_regex = ".+"  # An imported name may have a dot or a slash in it.

    def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        """Route only POST to an action, so that a skill may be called `match` or `import`."""
        name = request.path.rstrip("/").rpartition("/")[2]
        if not self.detail and name in ("match", "import") and request.method != "POST":
            return _detail(request, name=name)
        return super().dispatch(request, *args, **kwargs)

    def get_object(self) -> Skill:
        self.kwargs["name"] = make_storable(self.kwargs["name"])
        return super().get_object()

    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, editing.Conflict):
            return Response({"detail": str(exc)}, status.HTTP_409_CONFLICT)
        if isinstance(exc, Invalid):
            exc = exceptions.ValidationError({f.field: [f.message] for f in exc.findings})
        return super().handle_exception(exc)

    @extend_schema(parameters=[ReadOptionsSerializer])
    def retrieve(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        options = ReadOptionsSerializer(data=request.query_params)
        options.is_valid(raise_exception=True)
        serializer = self.get_serializer(self.get_object())
        serializer.context["show_draft"] = options.validated_data["draft"]  # type: ignore[index]
        return Response(serializer.data)

    @transaction.atomic
    def perform_create(self, serializer: Any) -> None:
        content = serializer.validated_data
        content.pop("number", None)
        draft = content.pop("draft", False)
        scripts_enabled = content.pop("scripts_enabled", None)
        team = content.pop("skill", {}).get("team")
        author = replace(self._get_author(), team_id=team.pk if team else None)
        serializer.instance = editing.create(content, author, draft=draft)
        _switch_scripts(serializer.instance.current, scripts_enabled)

    def update(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        return super().update(request, *args, **kwargs | {"partial": True})

    @transaction.atomic
    def perform_update(self, serializer: Any) -> None:
        changes = serializer.validated_data
        expected, draft = changes.pop("number", None), changes.pop("draft", False)
        serializer.context["show_draft"] = draft
        skill, author = editing.lock_skill(serializer.instance), self._get_author()
        scripts_enabled = changes.pop("scripts_enabled", None)
        if moved := changes.pop("skill", None):
            skill.team = moved["team"]
            skill.save(update_fields=["team"])
        base = editing.find_base(skill, expected, draft)
        _switch_scripts(base, scripts_enabled)
        if changes or (scripts_enabled is None and not moved):
            editing.edit(skill, changes, author, expected=expected, draft=draft)
        else:
            serializer.context["show_draft"] = base.draft
        serializer.instance = self.get_queryset().get(pk=skill.pk)

    @extend_schema(parameters=[DeleteOptionsSerializer])
    def destroy(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        options = DeleteOptionsSerializer(data=request.query_params)
        options.is_valid(raise_exception=True)
        skill, expected = self.get_object(), options.validated_data.get("version")
        newest = max(version.number for version in (skill.live, skill.draft) if version)
        if expected not in (None, newest):
            raise editing.Conflict(f"The skill is at version {newest}, not {expected}.")
        editing.delete(skill, state=None if expected is None else skill.state)
        return Response(status=status.HTTP_204_NO_CONTENT)

    @extend_schema(request=SkillQuerySerializer, responses=SkillTrialSerializer)
    @action(["POST"], detail=False)
    def match(self, request: Request) -> Response:
        """Rank the skills for a conversation's first message, with the reason for each."""
        query = SkillQuerySerializer(data=request.data)
        query.is_valid(raise_exception=True)
        return Response(SkillTrialSerializer(try_request(**query.validated_data)).data)

    @extend_schema(
        request=_UPLOADS,
        parameters=[ImportOptionsSerializer],
        responses={200: ImportReportSerializer, 400: ImportReportSerializer},
    )
    @action(["POST"], detail=False, url_path="import", parser_classes=[MultiPartParser])
    def upload(self, request: Request) -> Response:
        """Import a SKILL.md or a zip. It is a 400 only if no skill in it could be read."""
        options = ImportOptionsSerializer(data=request.query_params)
        options.is_valid(raise_exception=True)
        bundle = transfer.read_uploads(_read_uploads(request))
        if options.validated_data["preview"]:
            report = transfer.preview(bundle)
        else:
            report = transfer.import_bundle(bundle, self._get_author(SkillVersion.Source.IMPORT))
        return Response(ImportReportSerializer(report).data, 200 if bundle.skills else 400)

    def _get_author(self, source: SkillVersion.Source = SkillVersion.Source.API) -> editing.Author:
        key = ApiKey.objects.filter(pk=get_caller(self.request).key_id or 0).first()
        return editing.Author(f"the key {key.name}" if key else "", source)


def _switch_scripts(version: SkillVersion, enabled: bool | None) -> None:
    """Act only on a changed value, so that sending back what was read changes nothing."""
    if enabled is None or enabled == version.scripts_enabled:
        return
    if enabled:
        scripts.enable_scripts(version)
        register_declared([SCRIPT_KIND])
    else:
        scripts.disable_scripts(version.skill)


_detail = SkillViewSet.as_view(
    {"get": "retrieve", "put": "update", "patch": "partial_update", "delete": "destroy"},
    detail=True,
)


class SkillExportView(APIView):
    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        return super().perform_content_negotiation(request, force=True)

    @extend_schema(
        operation_id="skills_export",
        parameters=[OpenApiParameter("name", str, many=True, description="Default: every skill.")],
        responses={(200, "application/zip"): OpenApiTypes.BINARY},
    )
    def get(self, request: Request) -> HttpResponse:
        """Download a zip with one standard folder to a skill."""
        try:
            versions = find_versions(request.query_params.getlist("name"))
        except UnknownSkills as error:
            raise exceptions.NotFound(str(error)) from None
        headers = {"Content-Disposition": 'attachment; filename="skills.zip"'}
        return HttpResponse(
            export_zip(export_versions(versions)), "application/zip", headers=headers
        )


class _TooLarge(exceptions.APIException):
    status_code = status.HTTP_413_REQUEST_ENTITY_TOO_LARGE


def _read_uploads(request: Request) -> dict[str, bytes]:
    limit = settings.SOTTO_MAX_IMPORT_BYTES
    if request.content_type.startswith("multipart/"):
        uploads = [file for _, files in request.FILES.lists() for file in files]
        if len({file.name for file in uploads}) < len(uploads):
            raise exceptions.ParseError("Two of the files have one name. Send them in a zip.")
        if sum(file.size or 0 for file in uploads) <= limit:
            return {str(file.name): file.read() for file in uploads}
    elif len(data := request._request.read(limit + 1)) <= limit:
        return {"SKILL.md": data}
    raise _TooLarge(str(build_size_error(limit, "SOTTO_MAX_IMPORT_BYTES")))
