"""Sign-on through a real OpenID Connect provider, oidc-provider-mock."""

import subprocess
import sys
from contextlib import suppress

import httpx2
import pytest
from django.contrib.auth.models import Group, User
from django.test import Client as Browser

from sotto_app.models import Model, ProviderGroup, Team
from tests.support.client import Client
from tests.support.environment import eventually, free_port
from tests.support.upstream import PROMPT_TOKENS

# It has an environment of its own, since it fails under the Authlib that Sotto uses.
PACKAGES = ("oidc-provider-mock==0.3.4", "authlib==1.6.*")


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("provider"), free_port()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
    subprocess.run([*pip, "--quiet", "--no-compile", *PACKAGES], check=True)
    with (
        subprocess.Popen([folder / "bin/oidc-provider-mock", "--port", str(port)]) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):

        def is_up():
            with suppress(httpx2.TransportError):
                return client.get("/.well-known/openid-configuration")

        try:
            eventually(is_up, 60)
            yield client
        finally:
            process.kill()


@pytest.fixture
def sign_on(server, provider, configure):
    """Map the group "shop", and return a function that signs a person in and returns the page."""
    issuer = str(provider.base_url)
    configure(SOTTO_OIDC_ISSUER=issuer, SOTTO_OIDC_CLIENT_ID="sotto", SOTTO_OIDC_CLIENT_SECRET="s")
    group = ProviderGroup.objects.create(name="shop")
    group.teams.add(Team.objects.create(name="Shop"))
    group.roles.add(Group.objects.get(name="Reader"))

    def sign_in(subject, form=None, returns_in=None, **claims):
        provider.put(f"/users/{subject}", json={"groups": ["shop"]} | claims).raise_for_status()
        browser = Browser(headers={"Host": "localhost"})
        asked = browser.get("/sign-on/")["Location"]
        back = provider.post(asked, data=form or {"sub": subject}).headers["Location"]
        return (returns_in or browser).get(back, follow=True)

    return sign_in


@pytest.mark.installs
def test_a_person_signs_in_makes_a_key_and_sees_its_run(sign_on, provider, server, browser_page):
    Model.objects.create(name="scripted", input_price=0.25e6 / PROMPT_TOKENS, output_price=0)
    provider.put("/users/ann", json={"preferred_username": "ann", "groups": ["shop", "other"]})
    page = browser_page
    page.goto(f"{server}/admin/")
    page.get_by_role("link", name="Sign in with your organisation").click()
    page.fill("input[name=sub]", "ann")
    page.press("input[name=sub]", "Enter")
    page.wait_for_url(f"{server}/admin/")
    page.get_by_role("link", name="My team").first.click()
    assert "Shop" in page.inner_text("#spending")
    page.fill("[name=name]", "laptop")
    page.get_by_role("button", name="Make a key").click()
    with Client(server, page.inner_text("#new-key")) as client:
        assert client.chat("Where is my parcel?").status == 200
    page.get_by_text("I have copied it").click()
    assert "your keys $0.25" in page.inner_text("#spending")
    page.get_by_role("link", name="Runs").first.click()
    page.get_by_role("link", name="Where is my parcel?").click()
    assert "$0.25" in page.inner_text("#figures")


@pytest.mark.installs
def test_teams_and_roles_follow_the_groups_at_each_sign_in(sign_on, new_client):
    assert "no access" in sign_on("ann", groups=["unmapped"]).text and not User.objects.exists()
    ann = sign_on("ann").context["user"]
    assert [each.name for each in (*ann.teams.all(), *ann.groups.all())] == ["Shop", "Reader"]
    client = new_client(team=Team.objects.get(), owner=ann)
    assert client.chat().status == 200
    assert "no access" in sign_on("ann", groups=[]).text
    assert not ann.groups.exists() and client.chat().status == 401
    User.objects.update(is_active=False)
    assert "no access" in sign_on("ann").text


@pytest.mark.installs
def test_only_a_verified_address_gets_an_existing_account(sign_on):
    bob = User.objects.create_user("bob", "bob@example.com", "a-password")
    root = User.objects.create_superuser("root", "root@example.com")
    claims = {"email": "Bob@example.com", "preferred_username": "bob"}
    for subject, verified in (("1", False), ("2", "false"), ("3", None)):
        assert sign_on(subject, email_verified=verified, **claims).context["user"].pk > root.pk
    assert sign_on("4", email=root.email, email_verified=True).context["user"].pk > root.pk
    assert sign_on("5", preferred_username="admin").context["user"].username.startswith("admin-")
    signed_in = sign_on("6", email_verified=True, **claims).context["user"]
    assert signed_in == bob and not signed_in.has_usable_password()


@pytest.mark.installs
def test_a_denied_sign_on_or_one_begun_in_another_browser_is_refused(sign_on):
    assert "was refused" in sign_on("ann", form={"action": "deny"}).text
    assert "was refused" in sign_on("ann", returns_in=Browser()).text
    assert not User.objects.exists()


def test_the_local_administrator_signs_in_while_the_provider_is_down(
    client, admin_user, settings, upstream
):
    assert client.get("/sign-on/").status_code == 404
    assert "organisation" not in client.get("/admin/login/").text
    settings.SOTTO_OIDC_ISSUER, settings.SOTTO_OIDC_CLIENT_ID = upstream.origin, "sotto"
    upstream.stop()
    assert "local account can still sign in" in client.get("/sign-on/", follow=True).text
    form = {"username": "admin", "password": "password"}
    assert client.post("/admin/login/", form).status_code == 302
