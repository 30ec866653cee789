"""The routes that stock Django serves. `/v1` and `/health` have a handler of their own."""

from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/", admin.site.urls),
    path("api/", include("sotto_app.api.manage.urls")),
]
