"""The management API's routes, and its OpenAPI schema."""

from typing import Any

from django.urls import path
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.views import SpectacularAPIView
from rest_framework.routers import SimpleRouter

from sotto_app.api.authentication import KeyAuthentication
from sotto_app.api.manage.audit import AuditView
from sotto_app.api.manage.evaluations import CaseViewSet, EvaluationViewSet, TestSetViewSet
from sotto_app.api.manage.judges import JudgeViewSet
from sotto_app.api.manage.keys import KeyViewSet
from sotto_app.api.manage.run_control import (
    ApproveView,
    CancelView,
    ForgetView,
    ForkView,
    RejectView,
)
from sotto_app.api.manage.runs import RunFilesView, RunFileView, RunViewSet
from sotto_app.api.manage.skills import SkillExportView, SkillViewSet
from sotto_app.api.manage.sources import SkillSourceViewSet, WebhookView
from sotto_app.api.manage.teams import TeamViewSet
from sotto_app.api.manage.tools import ToolViewSet
from sotto_app.api.manage.upstreams import ModelViewSet, UpstreamViewSet


class KeyScheme(OpenApiAuthenticationExtension):
    target_class = KeyAuthentication
    name = "apiKey"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


router = SimpleRouter()
router.register("keys", KeyViewSet)
router.register("teams", TeamViewSet)
router.register("upstreams", UpstreamViewSet)
router.register("models", ModelViewSet)
router.register("skills", SkillViewSet)
router.register("skill-sources", SkillSourceViewSet)
router.register("tools", ToolViewSet)
router.register("test-sets", TestSetViewSet)
router.register("cases", CaseViewSet)
router.register("evaluations", EvaluationViewSet)
router.register("judges", JudgeViewSet)
router.register("runs", RunViewSet)

urlpatterns = [
    path("schema/", SpectacularAPIView.as_view(), name="schema"),
    path("audit/", AuditView.as_view()),
    path("skills/export.zip", SkillExportView.as_view()),
    path("skill-sources/<slug:name>/webhook/", WebhookView.as_view()),
    path("runs/forget/", ForgetView.as_view()),
    path("runs/<run:id>/cancel/", CancelView.as_view()),
    path("runs/<run:id>/approve/", ApproveView.as_view()),
    path("runs/<run:id>/reject/", RejectView.as_view()),
    path("runs/<run:id>/fork/", ForkView.as_view()),
    path("runs/<run:id>/files/", RunFilesView.as_view()),
    path("runs/<run:id>/files/<path:name>", RunFileView.as_view()),
    *router.urls,
]
