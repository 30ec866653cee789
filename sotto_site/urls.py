"""The routes that stock Django serves. `/v1`, `/health` and `/ready` have their own handler."""

from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from sotto_app.admin.gateway.users import sign_in
from sotto_app.api.manage.metrics import MetricsView

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/login/", sign_in),
    path("sign-on/", include("sotto_app.admin.gateway.sign_on")),
    path("admin/playground/", include("sotto_app.admin.review.playground")),
    path("admin/sessions/", include("sotto_app.admin.review.sessions")),
    path("admin/team/", include("sotto_app.admin.gateway.teams")),
    path("admin/", admin.site.urls),
    path("api/", include("sotto_app.api.manage.urls")),
    path("", include("sotto_app.api.catalog.views")),
    path("catalog/<slug:token>/", include("sotto_app.api.catalog.views")),
    path("metrics", MetricsView.as_view()),
]

handler403 = "sotto_app.admin.pages.show_forbidden"
handler404 = "sotto_app.admin.pages.show_not_found"
