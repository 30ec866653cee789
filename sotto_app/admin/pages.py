"""What the admin's pages share: routing, the page frame, badges and the sidebar."""

from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from django.conf import settings
from django.contrib import admin, messages
from django.contrib.auth.decorators import permission_required
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, is_valid_path, path, reverse
from django.utils.html import format_html_join
from django.views import defaults
from django.views.csrf import csrf_failure
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget

from sotto_app.models import Team
from sotto_app.services.access.keys import Caller
from sotto_app.services.access.visibility import build_caller


def admin_route(address: str, view: Callable[..., Any], name: str, *permissions: str) -> URLPattern:
    """Route a view for signed-in staff who have all the permissions, such as `view_run`."""
    needed = [f"sotto_app.{permission}" for permission in permissions]
    guarded = permission_required(needed, raise_exception=True)(view)
    return path(address, admin.site.admin_view(_return_after_sign_in(guarded)), name=name)


def _return_after_sign_in(view: Callable[..., Any]) -> Callable[..., Any]:
    """Lead back to an action's page. After an expired login, the browser asks for it by GET."""

    @wraps(view)
    def wrapper(request: HttpRequest, **arguments: Any) -> Any:
        response = view(request, **arguments)
        if response.status_code != 405 or request.method != "GET":
            return response
        messages.warning(request, "Nothing was done, as your login had expired. Try it again.")
        return redirect(_find_page_above(request.path))

    return wrapper


def _find_page_above(address: str) -> str:
    for parent in PurePosixPath(address).parents:
        match = is_valid_path(f"{parent}/")
        # Django's own routes take any text as an object's id, and its last route takes the rest.
        if match and "url" not in match.kwargs and match.kwargs.get("object_id", "0").isdigit():
            return f"{parent}/"
    return reverse("admin:index")


def get_caller(request: HttpRequest) -> Caller:
    """Return the signed-in person as a caller."""
    if "caller" not in vars(request):
        vars(request)["caller"] = build_caller(request.user)
    return vars(request)["caller"]


def render_page(
    request: HttpRequest, template: str, title: str, **context: Any
) -> TemplateResponse:
    frame = admin.site.each_context(request) | {"title": title}
    return TemplateResponse(request, f"sotto/{template}.html", frame | context)


def render_problem(request: HttpRequest, status: int, title: str, text: str) -> HttpResponse:
    """Render a page that says what went wrong, and leads on."""
    response = render_page(request, "problem", title, explanation=text)
    response.status_code = status
    return response.render()


def show_forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    if not _is_in_admin(request):
        return defaults.permission_denied(request, exception)
    text = (
        f"You are signed in as {request.user}, who lacks the permission for this. "
        "Ask an administrator to add you to a group that has it."
    )
    return render_problem(request, 403, "You may not do this", text)


def show_not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if not _is_in_admin(request):
        return defaults.page_not_found(request, exception)
    text = (
        "The address may be wrong, or what it led to has been deleted. Runs are deleted when they "
        "pass the retention period, or when their end user is erased."
    )
    return render_problem(request, 404, "This page does not exist", text)


def show_expired_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Explain a failed CSRF check, which mostly follows signing in again in another tab."""
    if not _is_in_admin(request):
        return csrf_failure(request, reason)
    text = (
        "Nothing was done. The form was opened before you last signed in, or came from another "
        f"site. Go back, copy anything that you typed, reload the page and try again. ({reason})"
    )
    return render_problem(request, 403, "This form has expired", text)


def _is_in_admin(request: HttpRequest) -> bool:
    return request.path_info.startswith("/admin/") and request.user.is_staff


def render_badges(*labelled: tuple[str, str]) -> str:
    """Render pairs of a label and its tone: good, warn, bad, info or muted."""
    return format_html_join(" ", '<span class="sotto-badge sotto-{1}">{0}</span>', labelled)


class PlainDeletion:
    """A ModelAdmin mixin whose deletion page shows a note in place of the related rows.

    Django would list each related row, as in "Tool_skills object (1)".
    """

    deletion_note: str

    def get_deleted_objects(self, objs: Iterable[Any], request: HttpRequest) -> Any:
        return [f"{each} ({self.deletion_note})" for each in objs], {}, set(), []


class Checkboxes:
    """A ModelAdmin mixin for links as checkboxes. In a list, one click would drop all others."""

    def formfield_for_manytomany(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        return db_field.formfield(widget=UnfoldAdminCheckboxSelectMultipleWidget, **kwargs)


class Page(NamedTuple):
    title: str
    icon: str  # a Material Symbols name
    url_name: str  # in the namespace "admin", unless it names another
    permission: str  # empty for none
    is_relevant: Callable[[Any], bool] = bool  # to this user

    @property
    def link(self) -> str:
        return reverse(self.url_name if ":" in self.url_name else f"admin:{self.url_name}")


def is_shared(user: Any = None) -> bool:
    """Return whether several people use this installation."""
    return Team.objects.exists() or User.objects.count() > 1


REVIEW: list[Page] = [
    Page("Home", "monitoring", "index", "sotto_app.view_tally"),
    Page("Runs", "forum", "sotto_app_run_changelist", "sotto_app.view_run"),
    Page("Sessions", "account_tree", "sessions:list", "sotto_app.view_run"),
    Page("Judges", "gavel", "sotto_app_judge_changelist", "sotto_app.view_judge"),
]

TESTING: list[Page] = [
    Page("Playground", "chat", "playground:page", "sotto_app.add_run"),
    Page("Test sets", "checklist", "sotto_app_testset_changelist", "sotto_app.view_testset"),
    Page("Evaluations", "science", "sotto_app_evaluation_changelist", "sotto_app.view_evaluation"),
]

SKILLS_AND_TOOLS: list[Page] = [
    Page("Skills", "auto_stories", "sotto_app_skill_changelist", "sotto_app.view_skill"),
    Page(
        "Skill sources", "commit", "sotto_app_skillsource_changelist", "sotto_app.view_skillsource"
    ),
    Page("Tools", "build", "sotto_app_tool_changelist", "sotto_app.view_tool"),
    Page("MCP servers", "dns", "sotto_app_mcpserver_changelist", "sotto_app.view_mcpserver"),
    Page("Memory", "bookmarks", "sotto_app_memory_changelist", "sotto_app.view_memory"),
]

GATEWAY: list[Page] = [
    Page("Models", "neurology", "sotto_app_model_changelist", "sotto_app.view_model"),
    Page("Upstreams", "cloud", "sotto_app_upstream_changelist", "sotto_app.view_upstream"),
    Page("API keys", "key", "sotto_app_apikey_changelist", "sotto_app.view_apikey"),
    Page("My team", "payments", "team:own", "", lambda user: user.teams.exists()),
]

USERS: list[Page] = [
    Page("Users", "person", "auth_user_changelist", "auth.view_user"),
    Page("Groups", "group", "auth_group_changelist", "auth.view_group"),
    Page("Teams", "groups", "sotto_app_team_changelist", "sotto_app.view_team", is_shared),
    Page(
        "Sign-on groups",
        "badge",
        "sotto_app_providergroup_changelist",
        "sotto_app.view_providergroup",
        lambda user: bool(settings.SOTTO_OIDC_ISSUER),
    ),
    Page(
        "Audit log",
        "history",
        "sotto_app_auditentry_changelist",
        "sotto_app.view_auditentry",
        is_shared,
    ),
]

SECTIONS = {
    "Review": REVIEW,
    "Testing": TESTING,
    "Skills and tools": SKILLS_AND_TOOLS,
    "Gateway": GATEWAY,
    "Users and groups": USERS,
}


def build_sidebar(request: HttpRequest) -> list[dict[str, Any]]:
    """Return the sidebar's sections, with only the pages that the user may open."""
    sections = []
    for title, pages in SECTIONS.items():
        items = [
            {"title": page.title, "icon": page.icon, "link": page.link}
            for page in pages
            if (not page.permission or request.user.has_perm(page.permission))
            and page.is_relevant(request.user)
        ]
        if items:
            sections.append({"title": title, "items": items})
    return sections
