"""Acting on runs under /api/runs/: cancel, approve, reject, fork and forget."""

import json
from typing import Any
from uuid import UUID

from asgiref.sync import async_to_sync
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema, inline_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sotto_app.api.authentication import HasKey, get_caller
from sotto_app.api.bodies import get_request_limits
from sotto_app.api.manage.base import StrictSerializer, describe_unknown_field
from sotto_app.api.manage.runs import RunSerializer
from sotto_app.core import fields
from sotto_app.core.dialects.client.base import read_shared_fields
from sotto_app.core.dialects.client.chat import read_messages
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.core.thinking import EFFORTS
from sotto_app.models import ApiKey, Run
from sotto_app.services.access import audit
from sotto_app.services.access.visibility import visible_to
from sotto_app.services.operations import retention
from sotto_app.services.runs import background
from sotto_app.services.runs.approvals import decide_call
from sotto_app.services.runs.forks import Overrides, fork


class RunStatusSerializer(serializers.Serializer[Any]):
    id = serializers.UUIDField()
    status = serializers.CharField()


class RejectionSerializer(StrictSerializer[Any]):
    call_id = serializers.CharField(required=False, help_text="Needed where several calls wait.")
    position = serializers.IntegerField(required=False, help_text="Of the `tool_call` step.")
    note = serializers.CharField(required=False, allow_blank=True, max_length=4000)


class ApprovalSerializer(RejectionSerializer):
    arguments = serializers.DictField(required=False, help_text="They replace the model's.")


class RunActionView(APIView):
    def get_run(self, id: UUID) -> Run:
        return get_object_or_404(visible_to(Run.objects.all(), get_caller(self.request)), id=id)

    def describe_key(self) -> str:
        return f"the key '{ApiKey.objects.get(pk=get_caller(self.request).key_id or 0)}'"

    def decide(self, id: UUID, form: RejectionSerializer, approved: bool) -> Response:
        form.is_valid(raise_exception=True)
        self.get_run(id)
        given = form.validated_data
        status = decide_call(
            id,
            given.get("call_id"),
            approved=approved,
            by=self.describe_key(),
            note=given.get("note", ""),
            arguments=json.dumps(given["arguments"]) if "arguments" in given else None,
            position=given.get("position"),
            user_id=get_caller(self.request).user_id,
        )
        return Response({"id": id, "status": status})


class CancelView(RunActionView):
    permission_classes = [HasKey]

    @extend_schema(request=None, responses=RunStatusSerializer)
    def post(self, request: Request, id: UUID) -> Response:
        """Cancel a run of this key, or with an administrator's key any run."""
        before, status = self.get_run(id).status, background.cancel(id, self.describe_key())
        if before != status == Run.Status.CANCELLED:
            audit.record("cancelled", f"run {id}")
        return Response({"id": id, "status": status})


class ApproveView(RunActionView):
    @extend_schema(request=ApprovalSerializer, responses=RunStatusSerializer)
    def post(self, request: Request, id: UUID) -> Response:
        """Let a waiting tool call run, as it is or with other arguments."""
        return self.decide(id, ApprovalSerializer(data=request.data), approved=True)


class RejectView(RunActionView):
    @extend_schema(request=RejectionSerializer, responses=RunStatusSerializer)
    def post(self, request: Request, id: UUID) -> Response:
        """Refuse a waiting tool call. The model is told, with the note, and the run goes on."""
        return self.decide(id, RejectionSerializer(data=request.data), approved=False)


# For the schema. The fields are checked by the code that checks them at /v1.
FORK_FIELDS: dict[str, serializers.Field] = {
    "position": serializers.IntegerField(min_value=0, help_text="The steps below it are kept."),
    "model": serializers.CharField(required=False),
    "effort": serializers.ChoiceField(EFFORTS, required=False),
    "reasoning_effort": serializers.CharField(required=False, help_text="The same as effort."),
    "thinking": serializers.DictField(required=False),
    "skills": serializers.JSONField(required=False, help_text='"auto", or a list of names.'),
    "message": serializers.CharField(required=False, help_text="The last user message's text."),
    "messages": serializers.ListField(child=serializers.DictField(), required=False),
}


class ForkView(RunActionView):
    permission_classes = [HasKey]

    @extend_schema(
        request=inline_serializer("Fork", dict(FORK_FIELDS)), responses={201: RunSerializer}
    )
    def post(self, request: Request, id: UUID) -> Response:
        """Start a new run from this run's steps below a position. It belongs to the caller."""
        parent = self.get_run(id)
        position, overrides = _read_fork(request.data, parent)
        run = async_to_sync(fork)(parent, position, overrides, get_caller(request))
        shown = RunSerializer(self.get_run(run.id), context={"request": request})
        return Response(shown.data, 201, headers={"X-Sotto-Run-Id": str(run.id)})


def _read_fork(data: object, parent: Run) -> tuple[int, Overrides]:
    if not isinstance(data, dict):
        raise RequestError("The request body must be a JSON object.")
    body: Json = {name: value for name, value in data.items() if value is not None}
    for name in data.keys() - FORK_FIELDS.keys():
        raise fields.invalid(name[:50], describe_unknown_field(name, FORK_FIELDS))
    if (position := fields.read_whole_number(body, "position", 0)) is None:
        raise fields.invalid("position", "is required; 0 runs it all again")
    effort = fields.read_choice(body, "effort" if "effort" in body else "reasoning_effort", EFFORTS)
    shared = read_shared_fields({"model": parent.model} | body, effort, get_request_limits())
    messages = fields.optional(body, "messages", list)
    return position, Overrides(
        shared["model"],
        shared["thinking"],
        shared["skills"],
        match_skills=body.get("skills") == "auto",
        message=fields.optional(body, "message", str) or "",
        messages=() if messages is None else read_messages(messages, get_request_limits()),
    )


class ForgettingSerializer(StrictSerializer[Any]):
    end_user = serializers.CharField(write_only=True, trim_whitespace=False)
    deleted = serializers.IntegerField(read_only=True)
    facts_retracted = serializers.IntegerField(required=False, help_text="Only in a reply.")
    not_removed = serializers.ListField(
        child=serializers.CharField(),
        required=False,
        help_text="Only in a reply: what stays of the end user's memory facts, and why.",
    )


class ForgetView(RunActionView):
    permission_classes = [HasKey]

    @extend_schema(request=ForgettingSerializer, responses=ForgettingSerializer)
    def post(self, request: Request) -> Response:
        """Erase an end user's runs, their copies and memory. An ordinary key erases its own."""
        form = ForgettingSerializer(data=request.data)
        form.is_valid(raise_exception=True)
        end_user, caller = form.validated_data["end_user"], get_caller(request)
        reply: dict[str, Any] = {"deleted": retention.erase_end_user(end_user, caller)}
        audit.record("erased", "the runs of an end user")
        memory = retention.erase_memory(end_user, caller)
        if memory.not_removed:
            reply |= {"facts_retracted": memory.retracted, "not_removed": memory.not_removed}
        return Response(reply)
