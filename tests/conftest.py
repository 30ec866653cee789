import shutil

import pytest
from django.apps import apps
from django.db import connection, transaction
from django.test import Client as DjangoClient
from django.test import TransactionTestCase
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from tests.support.client import Client
from tests.support.databases import Postgres, Redis
from tests.support.environment import eventually, missing
from tests.support.servers import ServerThread, Site
from tests.support.upstream import UPSTREAM_KEY, Upstream

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
hypothesis_settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # A browser test shows nothing about the database that other tests do not.
        names = set(item.fixturenames)
        if names & {"db", "transactional_db"} and "browser_page" not in names:
            item.add_marker("database")


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock():
        groups = _list_group_permissions()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", lambda _: _empty_tables(groups))
        yield
    # Sotto's threads keep their connections, and PostgreSQL drops no database that has any.
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    if connection.vendor == "postgresql":
        with django_db_blocker.unblock(), connection.cursor() as cursor:
            cursor.execute(f"SELECT pg_terminate_backend(pid) FROM {others}")


def _list_group_permissions():
    from django.contrib.auth.models import Group

    return set(Group.objects.values_list("name", "permissions"))


@transaction.atomic
def _empty_tables(groups):
    """Delete every row. Django's flush also recreates permissions, which takes most of a test."""
    from sotto_app.services.access.roles import create_groups

    kept = {"django_content_type", "auth_permission"}
    if is_unchanged := _list_group_permissions() == groups:
        kept |= {"auth_group", "auth_group_permissions"}
    with connection.cursor() as cursor:
        for table in set(connection.introspection.django_table_names()) - kept:
            cursor.execute(f"DELETE FROM {table}")
    if not is_unchanged:
        create_groups(apps.get_app_config("sotto_app"), verbosity=0)


@pytest.fixture
def new_upstream():
    """Return a function that starts another scripted upstream."""
    started = []
    yield lambda: started.append(Upstream()) or started[-1]
    for each in started:
        each.stop()


@pytest.fixture
def upstream(new_upstream):
    return new_upstream()


@pytest.fixture(scope="session")
def server_thread(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock():  # Its sweeper also runs between tests.
        thread = ServerThread()
        yield thread
        thread.stop()


@pytest.fixture
def configure(settings):
    """Return a function that changes settings and clears the server's caches."""
    from sotto_app.services.platform import cache

    def change(**values):
        for name, value in values.items():
            setattr(settings, name, value)
        for topic in {getattr(model, "cache_topic", "keys") for model in apps.get_models()}:
            cache.invalidate(topic)

    return change


@pytest.fixture
def server(server_thread, transactional_db, configure, upstream):
    """Yield the URL of Sotto, with an empty database and `upstream` as its default upstream."""
    from sotto_app.services.platform import metrics
    from sotto_app.services.runs.execution import open_runs

    configure(UPSTREAM_BASE_URL=upstream.url, UPSTREAM_API_KEY=UPSTREAM_KEY)
    yield server_thread.url
    upstream.stop()
    eventually(lambda: not open_runs)
    metrics.flush_totals()


@pytest.fixture
def new_client(server):
    """Return a function that creates a key with the given fields, and a client that sends it."""
    from sotto_app.services.access.keys import create_key

    clients = []

    def make(name="test", **fields):
        clients.append(Client(server, create_key(name, **{"allowed_tools": ["*"]} | fields)[1]))
        return clients[-1]

    yield make
    for each in clients:
        each.close()


@pytest.fixture
def sotto(new_client):
    """Return a client with an administrator's key."""
    return new_client("administrator", is_admin=True)


@pytest.fixture
def new_worker(server, monkeypatch):
    """Start workers in this process. They find queued runs in the database, without Celery."""
    from sotto_app.services.worker import event_loop
    from tests.support.workers import WorkerThread

    monkeypatch.setattr(event_loop, "SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(event_loop, "DELIVERY_SECONDS", 0)
    started = []
    yield lambda: started.append(WorkerThread()) or started[-1]
    for each in started:
        each.stop()


@pytest.fixture
def worker(new_worker):
    return new_worker()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def site(tmp_path):
    installation = Site(tmp_path)
    yield installation
    installation.close()


@pytest.fixture(scope="session")
def postgres():
    database = Postgres()
    yield database
    database.close()


@pytest.fixture
def redis_server(tmp_path):
    broker = Redis(tmp_path)
    yield broker
    broker.stop()


@pytest.fixture
def member(server, django_user_model):
    """Return a function that signs a new member of built-in groups in to the admin."""
    from django.contrib.auth.models import Group

    def sign_in(*groups, name=None, teams=()):
        user = django_user_model.objects.create_user(name or groups[0], is_staff=True)
        user.groups.set([Group.objects.get(name=group) for group in groups])
        user.teams.set(teams)
        client = DjangoClient(headers={"Host": "localhost"})
        client.force_login(user)
        client.user = user
        return client

    return sign_in


@pytest.fixture
def reviewer(member):
    return member("Reviewer", "Approver")


@pytest.fixture
def browser_page(monkeypatch):
    """Yield a blank page in Chromium. A script error or a refused resource fails the test."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome") or missing("Chromium")
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # Playwright runs a loop in this thread.
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        page = browser.new_context(viewport={"width": 1360, "height": 900}).new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on(
            "console", lambda line: "Content Security" in line.text and faults.append(line.text)
        )
        yield page
        browser.close()
    assert not faults


@pytest.fixture
def admin_page(server, browser_page, django_user_model):
    """Return a page that is signed in as a superuser. A cookie saves loading two pages."""
    client = DjangoClient()
    client.force_login(django_user_model.objects.create_superuser("admin"))
    cookies = [{"name": c.key, "value": c.value, "url": server} for c in client.cookies.values()]
    browser_page.context.add_cookies(cookies)
    return browser_page
