"""POST /api/runs/{id}/fork/: a key forks the runs that it can read, and the fork is its own."""

from uuid import UUID

from asgiref.sync import async_to_sync
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema, inline_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sotto_app.api.authentication import HasKey, caller_of
from sotto_app.api.manage.runs import RunSerializer
from sotto_app.api.openai.chat_request import read_messages
from sotto_app.api.openai.extensions import read_shared_fields
from sotto_app.core import fields
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.messages import Json
from sotto_app.core.thinking import EFFORTS
from sotto_app.models import Run
from sotto_app.services.trying.forks import Overrides, fork

# For the schema. The fields are checked by the code that checks them at /v1.
FIELDS: dict[str, serializers.Field] = {
    "position": serializers.IntegerField(min_value=0, help_text="The steps below it are kept."),
    "model": serializers.CharField(required=False),
    "effort": serializers.ChoiceField(EFFORTS, required=False),
    "reasoning_effort": serializers.CharField(required=False, help_text="The same as effort."),
    "thinking": serializers.DictField(required=False),
    "skills": serializers.JSONField(required=False, help_text='"auto", or a list of names.'),
    "message": serializers.CharField(required=False, help_text="The last user message's text."),
    "messages": serializers.ListField(child=serializers.DictField(), required=False),
}


class ForkView(APIView):
    permission_classes = [HasKey]

    @extend_schema(request=inline_serializer("Fork", dict(FIELDS)), responses={201: RunSerializer})
    def post(self, request: Request, id: UUID) -> Response:
        caller = caller_of(request)
        own = {} if caller.is_admin else {"key": caller.key_id}
        parent = get_object_or_404(Run, pk=id, **own)
        try:
            position, overrides = _read(request.data, parent)
            run = async_to_sync(fork)(parent, position, overrides, caller)
        except SottoError as error:
            problem = error.problem
            headers = {"Retry-After": problem.retry_after} if problem.retry_after else {}
            return Response({"detail": problem.message}, problem.status, headers=headers)
        shown = RunSerializer(Run.objects.get(pk=run.id), context={"request": request})
        return Response(shown.data, 201, headers={"X-Sotto-Run-Id": str(run.id)})


def _read(data: object, parent: Run) -> tuple[int, Overrides]:
    if not isinstance(data, dict):
        raise RequestError("The request body must be a JSON object.")
    body: Json = {name: value for name, value in data.items() if value is not None}
    for name in body.keys() - FIELDS.keys():
        raise fields.invalid(name[:50], f"is unknown; the fields are: {', '.join(FIELDS)}")
    if (position := fields.whole_number(body, "position", 0)) is None:
        raise fields.invalid("position", "is required; 0 runs it all again")
    effort = fields.one_of(body, "effort" if "effort" in body else "reasoning_effort", EFFORTS)
    shared = read_shared_fields({"model": parent.model} | body, effort)
    messages = fields.optional(body, "messages", list)
    return position, Overrides(
        shared["model"],
        shared["thinking"],
        shared["skills"],
        match_skills=body.get("skills") == "auto",
        message=fields.optional(body, "message", str) or "",
        messages=() if messages is None else read_messages(messages),
    )
