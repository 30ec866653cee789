"""Every route, against everyone who might call it. A route that is not in the table fails."""

import re

import httpx2
import pytest
from django.contrib.auth.models import Group, User
from django.test import Client as Browser
from django.urls import get_resolver

from sotto_app import models
from sotto_app.api.openai.handler import ROUTES
from tests.support.client import user
from tests.support.responses import respond

# Who gets past a route's guard. The owner is the ordinary key that made the run in question.
KEYS = {"owner", "another key", "administrator"}
OWNER = {"owner"}
OWNER_AND_ADMINISTRATOR = {"owner", "administrator"}
ADMINISTRATOR = {"administrator"}

KEY_ROUTES = {
    "v1/chat/completions": KEYS,
    "v1/embeddings": KEYS,
    "v1/models": KEYS,
    "v1/models/*": KEYS,
    "v1/responses": KEYS,
    "v1/responses/*/cancel": OWNER,
    "v1/responses/*/input_items": OWNER,
    "v1/responses/*": OWNER,
    "api/schema/": KEYS,
    "api/runs/": KEYS,
    "api/runs/forget/": KEYS,
    "api/runs/*/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/cancel/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/feedback/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/fork/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/approve/": ADMINISTRATOR,
    "api/runs/*/reject/": ADMINISTRATOR,
    "api/skills/export.zip": ADMINISTRATOR,
    "api/skills/import/": ADMINISTRATOR,
    "api/skills/match/": ADMINISTRATOR,
    "metrics": ADMINISTRATOR,
    **{
        f"api/{name}/{one}": ADMINISTRATOR
        for name in ("keys", "models", "skills", "tools", "upstreams")
        for one in ("", "*/")
    },
}

AUTHOR, REVIEWER, OPERATOR = {"Skill author"}, {"Reviewer"}, {"Operator"}
STAFF = AUTHOR | REVIEWER | OPERATOR | {"no group"}
SUPERUSERS = set()
STOCK = ("", "add/", "*/", "*/change/", "*/delete/", "*/history/")


def pages(model, allowed, *routes):
    return {f"admin/{model}/{route}": allowed for route in routes}


PAGE_ROUTES = {
    **{f"admin/{route}": STAFF for route in ("", "*", "*/", "jsi18n/", "r/*/*/", "search/")},
    **{f"admin/{route}/": STAFF for route in ("password_change", "password_change/done", "logout")},
    "admin/autocomplete/": SUPERUSERS,
    **pages("auth/user", SUPERUSERS, *STOCK, "*/password/"),
    **pages("auth/group", SUPERUSERS, *STOCK),
    **pages("sotto_app/apikey", OPERATOR, *STOCK, "*/revoke/"),
    **pages("sotto_app/apikey", SUPERUSERS, "*/delete/"),  # Keys are revoked instead.
    **pages("sotto_app/model", OPERATOR, *STOCK, "*/check/", "*/fit/"),
    **pages("sotto_app/upstream", OPERATOR, *STOCK),
    **pages("sotto_app/tool", OPERATOR, *STOCK, "*/try/"),
    **pages("sotto_app/mcpserver", OPERATOR, *STOCK, "*/discover/"),
    **pages("sotto_app/memory", OPERATOR, *STOCK),
    **pages("sotto_app/memory", SUPERUSERS, "add/", "*/delete/"),  # There is only ever one.
    **pages("playground", AUTHOR | REVIEWER, "", "turn/"),
    **pages("sotto_app/testset", AUTHOR | REVIEWER, *STOCK),
    **pages("sotto_app/case", AUTHOR | REVIEWER, *STOCK),
    **pages("sotto_app/case", REVIEWER, "from-run/*/"),
    **pages("sotto_app/evaluation", AUTHOR | REVIEWER, *STOCK),
    **pages("sotto_app/skill", AUTHOR, *STOCK, "try/", "*/try/", "preview/", "deleted/"),
    **pages("sotto_app/skill", SUPERUSERS, "try/*/"),  # It needs both skills and runs.
    **pages("sotto_app/skill", AUTHOR, "import/", "export/", "*/export/"),
    **pages("sotto_app/skill/versions/*", AUTHOR, "", "restore/", "file/"),
    **pages("sotto_app/run", REVIEWER, "", "export/"),
    **pages("sotto_app/run/*", REVIEWER, "", "change/", "live/", "conversation/", "messages/"),
    **pages("sotto_app/run/*", REVIEWER, "steps/*/", "steps/*/request/", "neighbour/*/"),
    **pages("sotto_app/run/*", REVIEWER, "rate/", "decide/", "cancel/", "fork/", "compare/"),
}
OPEN_ROUTES = {"", "admin/login/"}


def routes(patterns, prefix=""):
    for each in patterns:
        route = prefix + re.sub(r"\(\?P<\w+>.*?\)|<.*?>", "*", str(each.pattern)).strip("^$")
        yield from routes(each.url_patterns, route) if hasattr(each, "url_patterns") else [route]


def test_every_route_is_in_a_table():
    served = {*routes(get_resolver().url_patterns), *routes(get_resolver(ROUTES).url_patterns)}
    assert served == KEY_ROUTES.keys() | PAGE_ROUTES.keys() | OPEN_ROUTES


def test_each_key_reaches_only_its_routes(server, sotto, new_client, admin_client):
    callers = {"another key": new_client(), "administrator": sotto, "owner": new_client()}
    keyless = httpx2.Client(base_url=server, trust_env=False)
    keyless.cookies["sessionid"] = admin_client.cookies["sessionid"].value  # It is no key.
    models.Model.objects.create(name="scripted")
    own, wrong = respond(callers["owner"]), []
    for route, allowed in KEY_ROUTES.items():
        ids = {"v1/r": own.id, "api/runs": own.run_id, "v1/m": "scripted", "": "999"}
        path = "/" + route.replace("*", next(ids[each] for each in ids if route.startswith(each)))
        refusals = (403,) if allowed is ADMINISTRATOR else (403, 404)
        for method in ("GET", "POST", "PUT", "PATCH", "DELETE"):
            if keyless.request(method, path, json={}).status_code != 401:
                wrong.append((method, route, "no key"))
            for name, client in callers.items():
                status = client.request(method, path, json={}).status_code
                if status >= 500 or (status != 405 and (status in refusals) == (name in allowed)):
                    wrong.append((method, route, name, status))
    assert not wrong, str(wrong)


def test_an_operator_cannot_make_change_or_revoke_an_administrators_key(member):
    operator, at = member("Operator"), "/admin/sotto_app/apikey"
    key = models.ApiKey.objects.create(name="root", is_admin=True)
    operator.post(f"{at}/add/", {"name": "mine", "is_admin": "on"})
    mine = models.ApiKey.objects.get(name="mine", is_admin=False)
    operator.post(f"{at}/{mine.pk}/change/", {"name": "renamed", "is_admin": "on"})
    assert operator.get(f"{at}/{key.pk}/change/").status_code == 200
    assert operator.post(f"{at}/{key.pk}/change/", {"name": "taken"}).status_code == 403
    operator.post(f"{at}/{key.pk}/revoke/")
    operator.post(f"{at}/", {"action": "revoke", "_selected_action": key.pk})
    stored = models.ApiKey.objects.values_list("name", "is_admin", "revoked_at")
    assert list(stored) == [("renamed", False, None), ("root", True, None)]


@pytest.fixture
def subjects(sotto, upstream):
    """The id of one stored thing for each kind of page."""
    sotto.post("/api/skills/", json={"name": "tidy", "description": "Tidying.", "body": "Be neat."})
    made = [
        models.ApiKey.objects.create(name="shop"),
        models.Model.objects.create(name="scripted"),
        models.Upstream.objects.create(name="local", base_url=upstream.url),
        models.Tool.objects.create(name="look", url=upstream.url),
        models.McpServer.objects.create(name="files", url=upstream.url),
        models.Memory.objects.create(url=upstream.url),
        models.Skill.objects.get(),
        test_set := models.TestSet.objects.create(name="sums"),
        models.Case.objects.create(test_set=test_set, messages=[user("Two and two?")]),
        models.Evaluation.objects.create(name="sums", variants=[{"model": "scripted"}]),
        User.objects.create_user("someone"),
        Group.objects.create(name="Others"),
    ]
    ids = {each._meta.model_name: each.pk for each in made}
    return ids | {"versions": models.SkillVersion.objects.get().pk, "run": sotto.chat().run_id}


def page_at(route, subjects):
    route = (
        route.replace("try/*", f"try/{subjects['run']}")
        .replace("neighbour/*", "neighbour/next")
        .replace("steps/*", "steps/0")
    )
    return "/" + re.sub(r"(\w*)/\*", lambda at: f"{at[1]}/{subjects.get(at[1], 1)}", route)


def test_no_page_opens_for_a_visitor_a_key_or_a_user_who_is_not_staff(
    sotto, subjects, django_user_model
):
    member = django_user_model.objects.create_user("member", is_superuser=True)
    (signed_in := Browser()).force_login(member)
    with_key = Browser(headers={"Authorization": f"Bearer {sotto.key}"})
    for browser in (Browser(), with_key, signed_in):
        for route in PAGE_ROUTES.keys() - {"admin/logout/"}:
            for send in (browser.get, browser.post):
                assert send(page_at(route, subjects))["Location"].startswith("/admin/login/")


@pytest.mark.parametrize("group", sorted(STAFF))
def test_each_group_opens_only_its_pages(subjects, django_user_model, group):
    person = django_user_model.objects.create_user("person", is_staff=True)
    person.groups.set(Group.objects.filter(name=group))
    browser, wrong = Browser(), []
    browser.force_login(person)
    for route, allowed in PAGE_ROUTES.items():
        path = page_at(route, subjects)
        # Those who may are only shown the page, since a form that they sent would take effect.
        for send in [browser.get] if group in allowed else [browser.get, browser.post]:
            response = send(path, follow=True)
            refusals = (403,) if group in allowed else (403, 404, 405)
            if (response.status_code in refusals) == (group in allowed):
                wrong.append((send.__name__, route, response.status_code))
            assert "script-src 'self'" in response["Content-Security-Policy"]
    assert not wrong, str(wrong)
