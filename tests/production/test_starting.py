import runpy

import pytest
from django.core.exceptions import ImproperlyConfigured

from tests.support.environment import ROOT, free_port


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SOTTO_RETENTION_DAYS", "a month"),
        ("SOTTO_TRUSTED_PROXIES", "nginx"),
        ("ALLOWED_HOSTS", "https://sotto.example.com"),
        ("REDIS_URL", "localhost:6379"),
        ("UPSTREAM_BASE_URL", "http:localhost"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ImproperlyConfigured, match=name):
        runpy.run_path(ROOT / "sotto_site/settings.py")


def test_an_env_file_that_is_not_utf8_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHON_DOTENV_DISABLED")
    (tmp_path / ".env").write_text("SOTTO_LOG_LEVEL=info", encoding="utf-16")
    with pytest.raises(ImproperlyConfigured, match=r"\.env must be"):
        runpy.run_path(ROOT / "sotto_site/environment.py")


@pytest.mark.parametrize("scheme", ["mysql", "postgresql"])
def test_a_wrong_database_stops_the_start_with_one_line(site, scheme):
    url = f"{scheme}://sotto:hunter2-hunter2@127.0.0.1:{free_port()}/sotto"
    refused = site.run("serve", "--port", free_port(), DATABASE_URL=url)
    (line,) = refused.stderr.splitlines()
    assert (refused.returncode, "DATABASE_URL" in line, "hunter2" in line) == (1, True, False)
