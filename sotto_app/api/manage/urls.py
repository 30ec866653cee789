from django.urls import path
from rest_framework.routers import SimpleRouter

from sotto_app.api.manage.forgetting import ForgetView
from sotto_app.api.manage.forks import ForkView
from sotto_app.api.manage.keys import KeyViewSet
from sotto_app.api.manage.run_control import ApproveView, CancelView, RejectView
from sotto_app.api.manage.runs import RunViewSet
from sotto_app.api.manage.schema import schema_view
from sotto_app.api.manage.skills import SkillExportView, SkillViewSet
from sotto_app.api.manage.tools import ToolViewSet
from sotto_app.api.manage.upstreams import ModelViewSet, UpstreamViewSet

router = SimpleRouter()
router.register("keys", KeyViewSet)
router.register("upstreams", UpstreamViewSet)
router.register("models", ModelViewSet)
router.register("skills", SkillViewSet)
router.register("tools", ToolViewSet)
router.register("runs", RunViewSet)

urlpatterns = [
    path("schema/", schema_view, name="schema"),
    path("skills/export.zip", SkillExportView.as_view()),
    path("runs/forget/", ForgetView.as_view()),
    path("runs/<uuid:id>/cancel/", CancelView.as_view()),
    path("runs/<uuid:id>/approve/", ApproveView.as_view()),
    path("runs/<uuid:id>/reject/", RejectView.as_view()),
    path("runs/<uuid:id>/fork/", ForkView.as_view()),
    *router.urls,
]
