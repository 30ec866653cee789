"""`/api/skills/`: editing, matching, import and export."""

from typing import Any

from django.conf import settings
from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import exceptions, status, viewsets
from rest_framework.decorators import action
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sotto_app.api.authentication import caller_of
from sotto_app.api.bodies import too_large
from sotto_app.api.manage import skill_serializers as shapes
from sotto_app.models import ApiKey, Skill, SkillVersion
from sotto_app.models.fields import storable
from sotto_app.services.skills import editing, importing
from sotto_app.services.skills.checks import Invalid
from sotto_app.services.skills.exporting import UnknownSkills, exported, versions_named
from sotto_app.services.skills.trials import try_request
from sotto_app.skills.export import export_zip

_UPLOADS = {
    "application/zip": OpenApiTypes.BINARY,
    "text/markdown": OpenApiTypes.BINARY,
    "multipart/form-data": {
        "type": "object",
        "properties": {"file": {"type": "string", "format": "binary"}},
    },
}


class SkillViewSet(viewsets.ModelViewSet):
    """A write is published at once, as a new version. A field that is not sent keeps its value."""

    queryset = Skill.objects.exclude(current=None).select_related("current")
    serializer_class = shapes.SkillSerializer
    lookup_field = "name"
    lookup_value_regex = ".+"  # An imported name may have a dot or a slash in it.

    def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        """Only POST is an action's, so a skill may be called `match` or `import`."""
        name = request.path.rstrip("/").rpartition("/")[2]
        if not self.detail and name in ("match", "import") and request.method != "POST":
            return _detail(request, name=name)
        return super().dispatch(request, *args, **kwargs)

    def get_object(self) -> Skill:
        self.kwargs["name"] = storable(self.kwargs["name"])
        return super().get_object()

    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, editing.Conflict):
            return Response({"detail": str(exc)}, status.HTTP_409_CONFLICT)
        if isinstance(exc, Invalid):
            exc = exceptions.ValidationError({f.field: [f.message] for f in exc.findings})
        return super().handle_exception(exc)

    def perform_create(self, serializer: Any) -> None:
        serializer.validated_data.pop("number", None)
        serializer.instance = editing.create(serializer.validated_data, self._author())

    def update(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        return super().update(request, *args, **kwargs | {"partial": True})

    def perform_destroy(self, instance: Skill) -> None:
        editing.delete(instance)

    def perform_update(self, serializer: Any) -> None:
        changes = serializer.validated_data
        expected = changes.pop("number", None)
        serializer.instance = editing.edit(
            serializer.instance, changes, self._author(), expected=expected
        )

    @extend_schema(request=shapes.SkillQuerySerializer, responses=shapes.SkillTrialSerializer)
    @action(["POST"], detail=False)
    def match(self, request: Request) -> Response:
        """Which skills a conversation's first message would fire, best first, and why."""
        query = shapes.SkillQuerySerializer(data=request.data)
        query.is_valid(raise_exception=True)
        return Response(shapes.SkillTrialSerializer(try_request(**query.validated_data)).data)

    @extend_schema(
        request=_UPLOADS,
        parameters=[shapes.ImportOptionsSerializer],
        responses={200: shapes.ImportReportSerializer, 400: shapes.ImportReportSerializer},
    )
    @action(["POST"], detail=False, url_path="import", parser_classes=[MultiPartParser])
    def upload(self, request: Request) -> Response:
        """Import a SKILL.md or a zip. It is a 400 only if no skill in it could be read."""
        options = shapes.ImportOptionsSerializer(data=request.query_params)
        options.is_valid(raise_exception=True)
        bundle = importing.read_uploads(_uploaded(request))
        if options.validated_data["preview"]:
            report = importing.preview(bundle)
        else:
            report = importing.import_bundle(bundle, self._author(SkillVersion.Source.IMPORT))
        return Response(shapes.ImportReportSerializer(report).data, 200 if bundle.skills else 400)

    def _author(self, source: SkillVersion.Source = SkillVersion.Source.API) -> editing.Author:
        key = ApiKey.objects.filter(pk=caller_of(self.request).key_id or 0).first()
        return editing.Author(f"the key {key.name}" if key else "", source)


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
        """A zip with one standard folder to a skill."""
        try:
            versions = versions_named(request.query_params.getlist("name"))
        except UnknownSkills as error:
            raise exceptions.NotFound(str(error)) from None
        headers = {"Content-Disposition": 'attachment; filename="skills.zip"'}
        return HttpResponse(export_zip(exported(versions)), "application/zip", headers=headers)


class _TooLarge(exceptions.APIException):
    status_code = status.HTTP_413_REQUEST_ENTITY_TOO_LARGE


def _uploaded(request: Request) -> dict[str, bytes]:
    limit = settings.SOTTO_MAX_IMPORT_BYTES
    if request.content_type.startswith("multipart/"):
        uploads = [file for _, files in request.FILES.lists() for file in files]
        if len({file.name for file in uploads}) < len(uploads):
            raise exceptions.ParseError("Two of the files have one name. Send them in a zip.")
        if sum(file.size or 0 for file in uploads) <= limit:
            return {str(file.name): file.read() for file in uploads}
    elif len(data := request._request.read(limit + 1)) <= limit:
        return {"SKILL.md": data}
    raise _TooLarge(str(too_large(limit, "SOTTO_MAX_IMPORT_BYTES")))
