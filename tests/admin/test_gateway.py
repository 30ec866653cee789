"""The pages for upstreams, models, keys and people."""

import re

import pytest
from django.contrib.auth.models import Group, Permission, User

from sotto_app.models import ApiKey, Model, Upstream
from sotto_app.models.fields import decrypt_secret, encrypt_secret
from sotto_app.services.access.keys import create_key
from tests.support.client import Client
from tests.support.models import model_that

SECRET = "sk-of-the-provider-0123456789"
AT = "/admin/sotto_app"
NO_ROUTES = {"routes-TOTAL_FORMS": 0, "routes-INITIAL_FORMS": 0}


@pytest.fixture
def own(db):
    url = "http://127.0.0.1:1/v1"  # never called
    upstream = Upstream.objects.create(
        name="own", base_url=url, sealed_api_key=encrypt_secret(SECRET)
    )
    Model.objects.create(name="chat").routes.create(upstream=upstream)
    return upstream


@pytest.fixture
def allowed(client, db):
    """A client signed in with only these permissions."""

    def sign_in(*codenames):
        user = User.objects.create_user("someone", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)
        return client

    return sign_in


def test_an_operator_sets_up_a_model_checks_it_and_makes_a_key(admin_page, server, new_upstream):
    page, provider = admin_page, new_upstream()
    provider.script = model_that(schemas=True)

    def add(kind, **fields):
        page.goto(f"{server}{AT}/{kind}/add/")
        for name, value in fields.items():
            page.fill(f"[name={name}]", value)

    add("upstream", name="own", base_url=provider.url, api_key=SECRET)
    page.click("[name=_save]")
    add("model", name="chat", input_price="2")
    page.select_option("[name=routes-0-upstream]", label="own")
    page.select_option("[name=effort]", "low")
    page.click("[name=_continue]")
    page.get_by_role("button", name="Check model").click()
    page.get_by_role("button", name="Save these settings").click()
    assert page.input_value("[name=strategy]") == "staged"
    assert page.is_checked("[name=prompted_tools]")
    add("apikey", name="shop", allowed_models="chat")
    page.click("[name=_save]")
    with Client(server, page.inner_text("#new-key")) as client:
        assert client.chat(model="chat").reasoning
        assert provider.seen[-1].headers["Authorization"] == f"Bearer {SECRET}"
        page.get_by_text("I have copied it").click()
        page.get_by_role("link", name="shop").click()
        page.get_by_text("Revoke…").click()
        assert client.key not in page.content()
        page.get_by_role("button", name="Revoke this key").click()
        page.get_by_text("Revoked: shop.").wait_for()
        assert client.chat(model="chat").status == 401


@pytest.mark.parametrize(
    ("changes", "status", "key"),
    [
        ({}, 302, SECRET),
        ({"api_key": " another-secret "}, 302, "another-secret"),
        ({"remove_api_key": "on"}, 302, ""),
        ({"base_url": "http://127.0.0.1:2/v1"}, 200, SECRET),
        ({"base_url": "http://127.0.0.1:2/v1", "api_key": "another-secret"}, 302, "another-secret"),
        ({"retries": 99, "api_key": "another-secret"}, 200, SECRET),
    ],
)
def test_an_upstreams_key_is_kept_or_changed_and_never_shown(
    admin_client, own, changes, status, key
):
    url = f"{AT}/upstream/{own.pk}/change/"
    form = {"name": "own", "base_url": own.base_url, "timeout_seconds": 9, "retries": 1}
    reply = admin_client.post(url, form | changes)
    assert (reply.status_code, decrypt_secret(Upstream.objects.get().sealed_api_key)) == (
        status,
        key,
    )
    assert not re.search(f"{SECRET}|another-secret|gAAAA", reply.text + admin_client.get(url).text)


def test_saving_a_models_form_unchanged_keeps_its_settings(admin_client):
    thinking = {"effort": "low", "budget_tokens": 0, "samples": 2, "mode": "staged"}
    profile = {"tools": "prompted", "refused": ["seed"]}
    model = Model.objects.create(name="m", thinking=thinking, profile=profile)
    url = f"{AT}/model/{model.pk}/change/"
    form = admin_client.get(url).context["adminform"].form
    shown = {field.name: field.value() for field in form if field.value() is not None}
    assert admin_client.post(url, shown | NO_ROUTES).status_code == 302
    assert Model.objects.values_list("thinking", "profile").get() == (thinking, profile)


def test_clearing_the_overrides_removes_them(admin_client):
    model = Model.objects.create(name="m", profile={"tools": "prompted", "refused": ["seed"]})
    admin_client.post(f"{AT}/model/{model.pk}/change/", {"name": "m", "profile": ""} | NO_ROUTES)
    assert Model.objects.get().profile == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"refuse": []}', "has no field"),
        ("{", "valid JSON"),
        ("[1]", "Give an object"),
        ("0", "Give an object"),
    ],
)
def test_a_wrong_override_is_explained(admin_client, text, cause):
    reply = admin_client.post(f"{AT}/model/add/", {"name": "m", "profile": text} | NO_ROUTES)
    assert cause in reply.text and not Model.objects.exists()


def test_routes_need_no_permission_beside_their_models(allowed, own):
    client = allowed("add_model", "change_model", "delete_model")
    route = {"routes-TOTAL_FORMS": 1, "routes-0-upstream": own.pk, "routes-0-weight": 2}
    client.post(f"{AT}/model/add/", {"name": "m", "routes-0-fallback": 0} | NO_ROUTES | route)
    model = Model.objects.get(routes__weight=2)
    assert client.post(f"{AT}/model/{model.pk}/delete/", {"post": "yes"}).status_code == 302


def test_someone_who_may_only_look_sees_every_page_and_changes_nothing(allowed, own):
    client = allowed("view_model", "view_upstream", "view_apikey")
    ids = {"upstream": own.pk, "model": Model.objects.get().pk, "apikey": create_key("k")[0].pk}
    for kind, pk in ids.items():
        assert client.get(f"{AT}/{kind}/").status_code == 200
        assert client.get(f"{AT}/{kind}/{pk}/change/").status_code == 200
    for kind, verb in (("model", "check"), ("model", "fit"), ("apikey", "revoke")):
        assert client.post(f"{AT}/{kind}/{ids[kind]}/{verb}/").status_code == 403


def test_a_new_keys_secrets_are_in_the_page_alone(admin_client):
    form = {"name": "k", "allowed_models": "a, b*\r\n\r\nc", "webhook_url": "http://127.0.0.1:1/"}
    reply = admin_client.post(f"{AT}/apikey/add/", form)
    assert "whsec_" in reply.text and "sk-sotto-" in reply.text
    assert "no-store" in reply["Cache-Control"] and "messages" not in reply.cookies
    assert ApiKey.objects.get().allowed_models == ["a", "b*", "c"]


def test_a_date_is_enough_for_an_expiry(admin_client):
    admin_client.post(f"{AT}/apikey/add/", {"name": "k", "expires_at_0": "2999-01-31"})
    assert ApiKey.objects.get().expires_at.isoformat() == "2999-01-31T00:00:00+00:00"


def test_every_field_of_a_key_that_can_be_set_is_on_its_form(admin_client):
    page = admin_client.get(f"{AT}/apikey/add/").text
    names = [
        field.name
        for field in ApiKey._meta.fields
        if field.editable and not field.auto_created and not field.is_relation
    ]
    assert [name for name in names if f'name="{name}' not in page] == []


def test_a_new_user_gets_groups_and_can_sign_in(admin_client, client):
    group, password = Group.objects.create(name="Night shift"), "a-long-password-4821"
    form = admin_client.get("/admin/auth/user/add/").context["adminform"].form.initial
    form |= {"username": "new", "password1": password, "password2": password, "groups": group.pk}
    admin_client.post("/admin/auth/user/add/", form)
    assert client.login(username="new", password=password)
    assert client.get("/admin/").status_code == 200 and group.user_set.exists()


def test_only_a_superuser_makes_another_or_sets_ones_password(allowed, admin_user):
    client = allowed("change_user")
    me = User.objects.get(username="someone")
    form = {"username": "someone", "is_staff": "on", "is_active": "on", "is_superuser": "on"}
    assert client.get(f"/admin/auth/user/{admin_user.pk}/password/").status_code == 404
    assert client.post(f"/admin/auth/user/{me.pk}/change/", form).status_code == 302
    assert User.objects.filter(is_superuser=True).get() == admin_user


def test_the_only_superuser_stays_one(admin_client, admin_user):
    at = f"/admin/auth/user/{admin_user.pk}"
    flags = dict.fromkeys(("is_active", "is_staff", "is_superuser"), "on")
    for dropped in flags:
        form = {name: "on" for name in flags if name != dropped} | {"username": "admin"}
        assert "only superuser" in admin_client.post(f"{at}/change/", form).text
    assert "only superuser" in admin_client.post(f"{at}/delete/", {"post": "yes"}).text
    User.objects.create_superuser("second")
    assert admin_client.post(f"{at}/change/", form).status_code == 302


def test_the_list_of_users_shows_who_is_active(admin_client):
    assert "column-is_active" in admin_client.get("/admin/auth/user/").text


def test_a_key_that_would_not_work_is_refused_or_warned_of(admin_client, own):
    past = admin_client.post(f"{AT}/apikey/add/", {"name": "k", "expires_at_0": "2020-01-31"})
    assert "in the past" in past.text and not ApiKey.objects.exists()
    form = {"name": "k", "allowed_models": "chat, gtp-5", "monthly_budget": 5}
    page = admin_client.post(f"{AT}/apikey/add/", form).text
    assert "no model that matches gtp-5." in page and "it is refused chat." in page
