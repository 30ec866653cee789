"""Every route, against everyone who might call it. A route that is not in the table fails."""

import re
from io import BytesIO
from zipfile import ZipFile

import httpx2
import pytest
from django.contrib.auth.models import Group, User
from django.test import Client as Browser
from django.urls import get_resolver

from sotto_app import models
from sotto_app.api.v1.handler import ROUTES
from sotto_app.services.access.roles import ROLES
from tests.support.client import user
from tests.support.responses import respond
from tests.support.tools import add_tool
from tests.support.upstream import Say, call

# Who gets past a route's guard. The owner is the ordinary key that made the run in question.
KEYS = {"owner", "another key", "administrator"}
OWNER = {"owner"}
OWNER_AND_ADMINISTRATOR = {"owner", "administrator"}
ADMINISTRATOR = {"administrator"}

KEY_ROUTES = {
    "v1/chat/completions": KEYS,
    "v1/embeddings": KEYS,
    "v1/messages": KEYS,
    "v1/messages/count_tokens": KEYS,
    "v1/models": KEYS,
    "v1/models/*": KEYS,
    "v1/responses": KEYS,
    "v1/responses/compact": KEYS,
    "v1/responses/input_tokens": KEYS,
    "v1/responses/*/cancel": OWNER,
    "v1/responses/*/input_items": OWNER,
    "v1/responses/*": OWNER,
    "api/schema/": KEYS,
    "api/runs/": KEYS,
    "api/runs/forget/": KEYS,
    "api/runs/*/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/cancel/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/feedback/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/files/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/files/*": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/fork/": OWNER_AND_ADMINISTRATOR,
    "api/runs/*/approve/": ADMINISTRATOR,
    "api/runs/*/reject/": ADMINISTRATOR,
    "api/skills/export.zip": ADMINISTRATOR,
    "api/skills/import/": ADMINISTRATOR,
    "api/skills/match/": ADMINISTRATOR,
    "api/skill-sources/*/sync/": ADMINISTRATOR,
    "api/skill-sources/": ADMINISTRATOR,
    "api/skill-sources/*/": ADMINISTRATOR,
    "api/audit/": ADMINISTRATOR,
    "api/test-sets/*/import/": ADMINISTRATOR,
    "api/evaluations/*/cancel/": ADMINISTRATOR,
    "api/evaluations/*/trials/": ADMINISTRATOR,
    "api/judges/*/figures/": ADMINISTRATOR,
    "api/keys/*/catalog/": ADMINISTRATOR,
    "metrics": ADMINISTRATOR,
    **{
        f"api/{name}/{one}": ADMINISTRATOR
        for name in (
            *("keys", "models", "skills", "teams", "tools", "upstreams"),
            *("cases", "evaluations", "judges", "test-sets"),
        )
        for one in ("", "*/")
    },
}

AUTHOR, REVIEWER, OPERATOR = {"Skill author"}, {"Reviewer"}, {"Operator"}
READER, APPROVER = {"Reader"}, {"Approver"}
READS_RUNS = READER | REVIEWER | APPROVER
STAFF = AUTHOR | OPERATOR | READS_RUNS | {"All teams"}  # That group alone gives no right.
SUPERUSERS = set()
READING = ("", "*/", "*/change/", "*/history/")
STOCK = (*READING, "add/", "*/delete/")


def pages(model, allowed, *routes):
    return {f"admin/{model}/{route}": allowed for route in routes}


PAGE_ROUTES = {
    **{f"admin/{route}": STAFF for route in ("", "*", "*/", "jsi18n/", "r/*/*/", "search/")},
    **{f"admin/{route}/": STAFF for route in ("password_change", "password_change/done", "logout")},
    "admin/autocomplete/": SUPERUSERS,
    **pages("auth/user", SUPERUSERS, *STOCK, "*/password/"),
    **pages("auth/group", SUPERUSERS, *STOCK),
    **pages("sotto_app/apikey", OPERATOR, *STOCK, "*/revoke/", "*/catalog/"),
    **pages("sotto_app/apikey", SUPERUSERS, "*/delete/"),  # Keys are revoked instead.
    **pages("sotto_app/model", OPERATOR, *STOCK, "*/check/", "*/fit/", "use-staged/"),
    **pages("sotto_app/upstream", OPERATOR, *STOCK),
    **pages("sotto_app/tool", OPERATOR, *STOCK, "*/try/"),
    **pages("sotto_app/mcpserver", OPERATOR, *STOCK, "*/discover/"),
    **pages("sotto_app/memory", OPERATOR, *STOCK),
    **pages("sotto_app/memory", SUPERUSERS, "add/", "*/delete/"),  # There is only ever one.
    **pages("playground", AUTHOR | REVIEWER, "", "turn/", "turn/*/"),
    **pages("sessions", READS_RUNS, "", "*/"),
    **pages("sotto_app/testset", AUTHOR | REVIEWER, *STOCK),
    **pages("sotto_app/case", AUTHOR | REVIEWER, *STOCK),
    **pages("sotto_app/case", REVIEWER, "from-run/*/", "from-runs/"),
    **pages("sotto_app/evaluation", AUTHOR | REVIEWER, *STOCK, "tune/"),
    **pages("sotto_app/evaluation", SUPERUSERS, "*/apply/"),  # It needs Operator and one more role.
    **pages("sotto_app/skill", AUTHOR, *STOCK),
    **pages("sotto_app/skill", AUTHOR, "import/"),
    **pages("sotto_app/skill", AUTHOR, "attach/", "*/attach/"),
    **pages("sotto_app/skill", AUTHOR, "*/discard/", "*/dismiss/", "*/undelete/"),
    **pages("sotto_app/run", READS_RUNS, "", "export/"),
    **pages("sotto_app/run/*", READS_RUNS, "", "change/", "live/", "messages/", "messages/*/"),
    **pages("sotto_app/skill", AUTHOR | READER, "*/patch/"),
    **pages("sotto_app/skillsource", SUPERUSERS, *STOCK, "*/sync/"),
    **pages(
        "sotto_app/run/*", READS_RUNS, "compare/", "steps/*/", "steps/*/request/", "neighbour/*/"
    ),
    **pages("sotto_app/run/*", REVIEWER, "rate/", "fork/"),
    **pages("sotto_app/run/*", READS_RUNS, "file/"),
    **pages("sotto_app/skill/versions/*", AUTHOR, "scripts/"),
    **pages("sotto_app/run/*", APPROVER, "decide/", "cancel/"),
    **pages("sotto_app/testset", AUTHOR | REVIEWER | READER, *READING),
    **pages("sotto_app/case", AUTHOR | REVIEWER | READER, *READING),
    **pages("sotto_app/evaluation", AUTHOR | REVIEWER | READER, *READING),
    **pages("sotto_app/skill", AUTHOR | READER, *READING, "export/", "*/export/", "deleted/"),
    **pages("sotto_app/skill", AUTHOR | READER, "try/", "*/try/", "preview/", "session/"),
    **pages("sotto_app/skill/versions/*", AUTHOR | READER, "", "publish/", "file/"),
    **pages("sotto_app/skill", READER, "try/*/"),  # It needs both skills and runs.
    **pages("sotto_app/judge", REVIEWER, *STOCK),
    **pages("sotto_app/judge", AUTHOR | REVIEWER | READER, *READING),
    **pages("sotto_app/skill", AUTHOR | READER, "*/scores/"),
    **pages("sotto_app/skill", AUTHOR, "*/move/"),
    **pages("sotto_app/skill", AUTHOR | READER, "*/improve/", "improvements/*/"),
    **pages("sotto_app/auditentry", SUPERUSERS, *STOCK),
    **pages("sotto_app/providergroup", SUPERUSERS, *STOCK),
    **pages("sotto_app/team", SUPERUSERS, *STOCK),
    **pages("team", STAFF, "", "*/", "*/keys/*/revoke/"),  # These go by membership.
}
OPEN_ROUTES = {"api/skill-sources/*/webhook/", "", "admin/login/", "sign-on/", "sign-on/callback/"}
# tests/api/test_catalog.py checks what each caller gets from these.
CATALOG = ("mcp", ".well-known/agent-skills/index.json", ".well-known/agent-skills/*.zip")
OPEN_ROUTES |= {prefix + route for prefix in ("", "catalog/*/") for route in CATALOG}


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
        models.RunFile.objects.get_or_create(run_id=own.run_id, name=own.run_id, size=0)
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


def add_improvement(**fields):
    skill = models.Skill.objects.get()
    given = {"rounds": 1, "reads_runs": False, "may_quote": True, "status": "completed"}
    return skill.improvements.create(base=skill.live, **given, **fields)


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
        models.Judge.objects.create(name="tone", rubric="Kind.", model="scripted"),
        User.objects.create_user("someone"),
        Group.objects.create(name="Others"),
        models.Team.objects.create(name="Shop"),
    ]
    ids = {each._meta.model_name: each.pk for each in made}
    ids["improvements"] = add_improvement().pk
    return ids | {"versions": models.SkillVersion.objects.get().pk, "run": sotto.chat().run_id}


def page_at(route, subjects):
    route = (
        re.sub(r"(try|from-run)/\*", rf"\1/{subjects['run']}", route)
        .replace("neighbour/*", "neighbour/next")
        .replace("steps/*", "steps/0")
        .replace("messages/*", "messages/0")
        .replace("sessions/*", f"sessions/{subjects['run']}")
        .replace("turn/*", f"turn/{subjects['run']}")
    )
    return "/" + re.sub(r"([\w-]*)/\*", lambda at: f"{at[1]}/{subjects.get(at[1], 1)}", route)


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
            is_refused = response.status_code in refusals
            if group not in allowed and response.redirect_chain:
                is_refused |= bool(
                    re.search("Nothing was done|Perhaps it was deleted", response.text)
                )
            if is_refused == (group in allowed):
                wrong.append((send.__name__, route, response.status_code))
            assert "script-src 'self'" in response["Content-Security-Policy"]
    assert not wrong, str(wrong)


HIDDEN = "zebra"  # in every name and text of the team that the walker is not in


@pytest.fixture
def hidden(new_client, sotto, upstream, new_upstream, member):
    """The id of one thing of each kind, all of one team. Its run awaits approval."""
    team = models.Team.objects.create(name=HIDDEN)
    insider = member(*ROLES.keys() - {"All teams"}, name="insider", teams=[team])
    skill = {"name": HIDDEN, "description": HIDDEN, "body": HIDDEN, "team": HIDDEN}
    sotto.post("/api/skills/", json=skill).raise_for_status()
    sotto.patch(f"/api/skills/{HIDDEN}/", json={"body": f"{HIDDEN}s", "draft": True})
    add_tool(sotto, new_upstream(), needs_approval=True, skills=[HIDDEN])
    model = models.Model.objects.create(name="scripted")
    model.skills.set(models.Skill.objects.all())
    client = new_client(HIDDEN, team=team, owner=insider.user)
    client.headers["X-Sotto-Session"] = HIDDEN
    upstream.will(Say(HIDDEN), Say(tool_calls=[call("look")]))
    client.chat(HIDDEN, model=HIDDEN)
    run_id = client.chat(HIDDEN, user=HIDDEN).run_id
    test_set = models.TestSet.objects.create(name=HIDDEN, team=team)
    made = [
        *(team, test_set, model, models.Tool.objects.get(name="look"), models.Skill.objects.get()),
        models.ApiKey.objects.get(name=HIDDEN),
        models.Judge.objects.create(name=HIDDEN, team=team, rubric=HIDDEN, model=HIDDEN),
        test_set.cases.create(messages=[user(HIDDEN)], expected=HIDDEN),
        test_set.evaluations.create(name=HIDDEN, team=team, variants=[{"model": HIDDEN}]),
    ]
    ids = {each._meta.model_name: each.pk for each in made}
    ids |= {"versions": models.Skill.objects.get().draft_id, "keys": ids["apikey"], "run": run_id}
    ids["improvements"] = add_improvement(team=team, evidence=HIDDEN).pk
    return insider, ids | dict.fromkeys(("sessions", "turn"), run_id)


def read_team_rows():
    names = ("Team", "ApiKey", "Run", "Rating", "Skill", "SkillVersion", "TestSet", "Case")
    return [
        list(getattr(models, name).objects.values()) for name in (*names, "Evaluation", "Judge")
    ]


def read_page(response):
    if response.streaming:
        return b"".join(response).decode()
    if response.get("Content-Type") == "application/zip":
        return str(ZipFile(BytesIO(response.content)).namelist())
    return response.content.decode(errors="replace")


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse")
@pytest.mark.parametrize("own_team", ["Other", None])
def test_no_page_shows_or_changes_another_teams_things(hidden, member, sotto, own_team):
    """The walker has every role at once, so a page that any role leaks through fails here."""
    insider, ids = hidden
    teams = [models.Team.objects.create(name=own_team)] if own_team else []
    outsider = member(*ROLES.keys() - {"All teams"}, name="outsider", teams=teams)
    mine = models.ApiKey.objects.create(name="mine", team=next(iter(teams), None))
    models.Run.objects.filter(id=sotto.chat(model="other").run_id).update(key=mine)
    served = {route for route in routes(get_resolver().url_patterns) if route.startswith("admin/")}
    paths = {page_at(route, ids) for route in served - {"admin/logout/", "admin/login/"}}
    form = {"post": "yes", "position": 1, "decision": "approve", "score": 1, "text": "zebras"}
    form |= {"state": models.Skill.objects.get().state, "test_set": ids["testset"], "models": "m"}
    lists = ("run", "run/export", "skill", "skill/export", "apikey", "testset", "case", "tool")
    for path in ("", "sessions/", "playground/", *(f"sotto_app/{name}/" for name in lists)):
        assert HIDDEN in read_page(insider.get(f"/admin/{path}")), path
    before, leaks = read_team_rows(), []
    for path in sorted(paths):
        replies = (outsider.get(path, follow=True), outsider.post(path, form))
        texts = (read_page(reply).replace("zebras", "") for reply in replies)
        if any(HIDDEN in text for text in texts):
            leaks.append(path)
    assert not leaks and read_team_rows() == before


def test_no_route_shows_a_key_another_teams_things(hidden, new_client):
    client, run_id = new_client(team=models.Team.objects.create(name="Other")), hidden[1]["run"]
    before = read_team_rows()
    for route in routes(get_resolver().url_patterns):
        for method in ("GET", "POST", "PATCH", "DELETE") if route.startswith("api/") else ():
            path = "/" + route.replace("*", run_id if "runs/" in route else HIDDEN)
            body = {"end_user": HIDDEN} if "forget" in route else {"position": 0}
            assert HIDDEN not in client.request(method, path, json=body).text, (method, route)
    assert read_team_rows() == before
