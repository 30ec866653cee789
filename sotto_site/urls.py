"""The routes that stock Django serves. `/v1`, `/health` and `/ready` have their own handler."""

from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from sotto_app.admin.sign_in import throttled_sign_in
from sotto_app.api.metrics import MetricsView

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/login/", throttled_sign_in),
    path("admin/", include("sotto_app.admin.trying.urls")),
    path("admin/", admin.site.urls),
    path("api/", include("sotto_app.api.manage.urls")),
    path("metrics", MetricsView.as_view()),
]
