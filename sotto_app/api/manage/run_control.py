"""/api/runs/{id}/cancel/, approve/ and reject/: steering a run that has not ended."""

import json
from typing import Any
from uuid import UUID

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sotto_app.api.authentication import HasKey, caller_of
from sotto_app.core.errors import RequestError
from sotto_app.models import ApiKey, Run
from sotto_app.services.runs import background
from sotto_app.services.runs.approvals import decide_call


class RunStatusSerializer(serializers.Serializer[Any]):
    id = serializers.UUIDField()
    status = serializers.CharField()


class RejectionSerializer(serializers.Serializer[Any]):
    call_id = serializers.CharField(required=False, help_text="Needed where several calls wait.")
    position = serializers.IntegerField(required=False, help_text="Of the `tool_call` step.")
    note = serializers.CharField(required=False, allow_blank=True, max_length=4000)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """A misspelt `arguments` must not approve the call as the model wrote it."""
        if unknown := self.initial_data.keys() - self.fields.keys():
            raise serializers.ValidationError({name: ["Unknown field."] for name in unknown})
        return attrs


class ApprovalSerializer(RejectionSerializer):
    arguments = serializers.DictField(required=False, help_text="They replace the model's.")


class _RunControl(APIView):
    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, RequestError):
            return Response({"detail": str(exc)}, exc.problem.status)
        return super().handle_exception(exc)

    def _key(self) -> str:
        return f"the key '{ApiKey.objects.get(pk=caller_of(self.request).key_id or 0)}'"

    def _decide(self, id: UUID, form: RejectionSerializer, approved: bool) -> Response:
        form.is_valid(raise_exception=True)
        given = form.validated_data
        status = decide_call(
            id,
            given.get("call_id"),
            approved=approved,
            by=self._key(),
            note=given.get("note", ""),
            arguments=json.dumps(given["arguments"]) if "arguments" in given else "",
            position=given.get("position"),
        )
        return Response({"id": id, "status": status})


class CancelView(_RunControl):
    permission_classes = [HasKey]

    @extend_schema(request=None, responses=RunStatusSerializer)
    def post(self, request: Request, id: UUID) -> Response:
        """Cancel a run of this key, or with an administrator's key any run."""
        caller = caller_of(request)
        own = {} if caller.is_admin else {"key": caller.key_id}
        get_object_or_404(Run.objects.only("id"), id=id, **own)
        return Response({"id": id, "status": background.cancel(id, self._key())})


class ApproveView(_RunControl):
    @extend_schema(request=ApprovalSerializer, responses=RunStatusSerializer)
    def post(self, request: Request, id: UUID) -> Response:
        """Let a waiting tool call run, as it is or with other arguments."""
        return self._decide(id, ApprovalSerializer(data=request.data), approved=True)


class RejectView(_RunControl):
    @extend_schema(request=RejectionSerializer, responses=RunStatusSerializer)
    def post(self, request: Request, id: UUID) -> Response:
        """Refuse a waiting tool call. The model is told, with the note, and the run goes on."""
        return self._decide(id, RejectionSerializer(data=request.data), approved=False)
