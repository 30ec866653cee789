"""What guards the admin and /api as a whole."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count, product

import httpx2
import pytest
from django.db.models import F
from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.validation import validate_schema

from sotto_app.admin.gateway import users
from sotto_app.models import SignInAttempt
from tests.support.browser import post_sign_in
from tests.support.client import user
from tests.support.servers import PASSWORD


@pytest.fixture
def visitor(server, django_user_model):
    """Makes a client without cookies, behind the proxy at a given address."""
    django_user_model.objects.create_superuser("admin", password=PASSWORD)
    return lambda address="203.0.113.1": httpx2.Client(
        base_url=server, headers={"X-Forwarded-For": address}, trust_env=False, verify=False
    )


def guesses(client, times, username="admin"):
    return [post_sign_in(client, username, "wrong").status_code for _ in range(times)]


def test_after_five_wrong_passwords_even_the_right_one_waits(visitor):
    assert guesses(visitor(), 6) == [200] * 5 + [429]
    refused = post_sign_in(visitor(), " ADMIN ")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "300")
    SignInAttempt.objects.update(made_at=F("made_at") - timedelta(minutes=5))
    assert post_sign_in(visitor()).status_code == 302


def test_guesses_made_at_once_get_no_more_tries(visitor):
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda _: guesses(visitor(), 1)[0], range(12)))
    assert statuses.count(200) <= 5
    assert set(statuses) <= {200, 429}


def test_a_stranger_does_not_lock_out_another_address(visitor):
    guesses(visitor(), 6)
    assert post_sign_in(visitor("203.0.113.2")).status_code == 302


def test_a_stranger_at_the_same_address_does_not_lock_out_a_known_browser(visitor):
    owner = visitor()
    post_sign_in(owner)
    del owner.cookies["sessionid"]
    assert guesses(visitor(), 6)[-1] == 429
    assert post_sign_in(owner).status_code == 302


def test_one_address_cannot_try_name_after_name(db):
    assert [users.admit_attempt(f"name {n}", "here") for n in range(21)] == [True] * 20 + [False]


def test_after_guesses_from_many_addresses_only_a_known_browser_may_try(db):
    assert [users.admit_attempt("admin", f"address {n}") for n in range(21)] == [True] * 20 + [
        False
    ]
    assert users.admit_attempt("admin", "a browser", is_known=True)


def test_addresses_in_one_ipv6_network_count_as_one():
    assert users.group_address("2001:db8::1") == users.group_address("2001:db8::2")
    assert users.group_address("::ffff:203.0.113.1") == "203.0.113.1"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_cookies_are_secure_exactly_when_the_request_came_by_tls(visitor, scheme):
    page = visitor().get("/admin/login/", headers={"X-Forwarded-Proto": scheme})
    assert ("Secure" in page.headers["Set-Cookie"]) == (scheme == "https")
    assert ("Strict-Transport-Security" in page.headers) == (scheme == "https")


def test_the_policy_lets_the_theme_work_and_stops_an_injected_script(admin_page, server):
    admin_page.goto(f"{server}/admin/auth/user/")
    assert admin_page.evaluate("Boolean(window.Alpine)")
    page = admin_page.context.browser.new_page()  # The fixture's own page must break no rule.
    page.goto(f"{server}/admin/login/")
    page.evaluate("""() => {
        const script = Object.assign(document.createElement("script"), {text: "window.ran = 1"});
        document.body.append(script);
    }""")
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("path", ["/api/skills/", "/admin/login/", "/v1/chat/completions"])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused_by_name(sotto, settings, path, chunked):
    settings.SOTTO_MAX_BODY_BYTES = 1000
    response = sotto.post(path, content=iter([b" " * 600] * 2) if chunked else b" " * 1200)
    assert response.status_code == 413
    assert "SOTTO_MAX_BODY_BYTES" in response.text


def test_commas_in_text_do_not_count_as_values(sotto, settings):
    settings.SOTTO_MAX_JSON_VALUES = 50
    assert sotto.chat('\\", [{' * 100 + "\\").status == 200
    assert "SOTTO_MAX_JSON_VALUES" in sotto.chat('\\"\\', wide=[0] * 50).error["message"]


def test_a_chunked_body_within_the_limit_is_read(sotto):
    parts = iter([b'{"name": "tidy", "descri', b'ption": "Tidying up.", "body": "Be neat."}'])
    sotto.post("/api/skills/", content=parts, headers={"Content-Type": "application/json"})
    assert sotto.get("/api/skills/tidy/").json()["body"].strip() == "Be neat."


def test_the_openapi_description_is_valid_and_generates_without_warnings():
    validate_schema(SchemaGenerator().get_schema(public=True))
    assert not GENERATOR_STATS


def test_nul_in_a_url_or_a_form_is_never_a_500(server, sotto, visitor):
    post_sign_in(browser := visitor())
    for kind in ("run", "skill", "tool", "apikey", "model", "upstream", "testset", "case"):
        page = f"/admin/sotto_app/{kind}/"
        for rest in ("?q=a%00%ED%A0%BD", "?name=%00", "%00/change/"):
            assert browser.get(page + rest).status_code < 500
        form = {"csrfmiddlewaretoken": browser.cookies["csrftoken"], "name": "a\0"}
        assert browser.post(f"{page}add/", data=form).status_code < 500
    for path in ("skills/%00/", "models/a%00/", "runs/%00/", "runs/?model=%00"):
        assert sotto.get(f"/api/{path}").status_code < 500
    assert post_sign_in(visitor(), "a\0").status_code == 200


def test_unstorable_text_in_any_field_of_the_api_is_never_a_500(sotto, upstream):
    run, bad = f"/api/runs/{sotto.chat().run_id}", "a\0\ud83d"
    sound = {
        "/api/keys/": {},
        "/api/upstreams/": {"base_url": upstream.url},
        "/api/models/": {},
        "/api/tools/": {"url": upstream.url},
        "/api/skills/": {"description": "Tidying up.", "body": "Be neat."},
        "/api/skills/match/": {"text": "Hello"},
        "/api/test-sets/": {},
        "/api/cases/": {"test_set": "sums", "messages": [user("Sum?")], "expected": "4"},
        "/api/evaluations/": {"test_set": "sums", "models": ["scripted"]},
        f"{run}/feedback/": {"score": 3},
        f"{run}/fork/": {"position": 0},
    }
    sotto.post("/api/test-sets/", json={"name": "sums"}).raise_for_status()
    sotto.post("/api/cases/", json=sound["/api/cases/"]).raise_for_status()
    described, names = sotto.get("/api/schema/?format=json").json(), count()
    for path, body in sound.items():
        post = described["paths"][path.replace(run, "/api/runs/{id}")]["post"]
        kind = post["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
        fields = described["components"]["schemas"][kind]["properties"]
        for field, value in product(fields, (bad, [bad], {bad: bad}, {"title": bad})):
            named = {"name": f"name-{next(names)}"} if "name" in fields else {}
            content = json.dumps(named | body | {field: value})
            sent = sotto.post(path, content=content, headers={"Content-Type": "application/json"})
            assert sent.status_code < 500, (path, field, value)
        assert sotto.get(path).status_code < 500
