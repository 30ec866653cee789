"""`POST /api/runs/forget/`: deleting all of one end user's runs."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sotto_app.api.authentication import HasKey, caller_of
from sotto_app.services.operations import erasure


class ForgettingSerializer(serializers.Serializer[Any]):
    end_user = serializers.CharField(write_only=True, trim_whitespace=False)
    deleted = serializers.IntegerField(read_only=True)


class ForgetView(APIView):
    permission_classes = [HasKey]

    @extend_schema(request=ForgettingSerializer, responses=ForgettingSerializer)
    def post(self, request: Request) -> Response:
        """Erase an end user's runs and their copies. An ordinary key erases only its own runs."""
        form, caller = ForgettingSerializer(data=request.data), caller_of(request)
        form.is_valid(raise_exception=True)
        key_id = None if caller.is_admin else caller.key_id
        runs = erasure.runs_of(form.validated_data["end_user"], key_id)
        return Response({"deleted": erasure.erase(runs)})
