"""The sidebar. A person sees only the pages that their permissions open."""

from typing import Any, NamedTuple

from django.http import HttpRequest
from django.urls import reverse


class Page(NamedTuple):
    title: str
    icon: str  # a Material Symbols name
    url_name: str  # in the namespace "admin", unless it names another
    permission: str

    @property
    def link(self) -> str:
        return reverse(self.url_name if ":" in self.url_name else f"admin:{self.url_name}")


REVIEW: list[Page] = [
    Page("Home", "monitoring", "index", "sotto_app.view_tally"),
    Page("Runs", "forum", "sotto_app_run_changelist", "sotto_app.view_run"),
]

TRYING: list[Page] = [
    Page("Playground", "chat", "trying:playground", "sotto_app.add_run"),
    Page("Test sets", "checklist", "sotto_app_testset_changelist", "sotto_app.view_testset"),
    Page("Evaluations", "science", "sotto_app_evaluation_changelist", "sotto_app.view_evaluation"),
]

SKILLS_AND_TOOLS: list[Page] = [
    Page("Skills", "auto_stories", "sotto_app_skill_changelist", "sotto_app.view_skill"),
    Page("Tools", "build", "sotto_app_tool_changelist", "sotto_app.view_tool"),
    Page("MCP servers", "dns", "sotto_app_mcpserver_changelist", "sotto_app.view_mcpserver"),
    Page("Memory", "bookmarks", "sotto_app_memory_changelist", "sotto_app.view_memory"),
]

GATEWAY: list[Page] = [
    Page("Models", "neurology", "sotto_app_model_changelist", "sotto_app.view_model"),
    Page("Upstreams", "cloud", "sotto_app_upstream_changelist", "sotto_app.view_upstream"),
    Page("API keys", "key", "sotto_app_apikey_changelist", "sotto_app.view_apikey"),
]

PEOPLE: list[Page] = [
    Page("Users", "person", "auth_user_changelist", "auth.view_user"),
    Page("Groups", "group", "auth_group_changelist", "auth.view_group"),
]

SECTIONS = {
    "Review": REVIEW,
    "Try and prove": TRYING,
    "Skills and tools": SKILLS_AND_TOOLS,
    "Gateway": GATEWAY,
    "People": PEOPLE,
}


def sidebar(request: HttpRequest) -> list[dict[str, Any]]:
    sections = []
    for title, pages in SECTIONS.items():
        items = [
            {"title": page.title, "icon": page.icon, "link": page.link}
            for page in pages
            if request.user.has_perm(page.permission)
        ]
        if items:
            sections.append({"title": title, "items": items})
    return sections
