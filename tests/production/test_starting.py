import os
import runpy
from unittest.mock import patch

import pytest
from django.core.exceptions import ImproperlyConfigured

from sotto_app.services.operations.first_start import refuse_weak_secrets
from tests.support.environment import ROOT, clean_environment, free_port


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SOTTO_RETENTION_DAYS", "a month"),
        ("SOTTO_RETENTION_DAYS", "30 days"),
        ("SOTTO_RETENTION_DAYS", "0"),
        ("SOTTO_MAX_TOOLS", "1.5"),
        ("SOTTO_MAX_TOOLS", "$SOTTO_MAX_TOOLS"),
        ("SOTTO_LOG_LEVEL", "very\nloud"),
        ("SOTTO_TRUSTED_PROXIES", "nginx"),
        ("ALLOWED_HOSTS", "https://sotto.example.com"),
        ("REDIS_URL", "localhost:6379"),
        ("UPSTREAM_BASE_URL", "http:localhost"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ImproperlyConfigured, match=rf"^{name} .*\Z"):
        runpy.run_path(ROOT / "sotto_site/settings.py")


@pytest.fixture
def read_env_file(monkeypatch, tmp_path):
    def read(text):
        (tmp_path / ".env").write_bytes(text.encode())
        with patch.dict(os.environ, clean_environment(), clear=True):
            del os.environ["PYTHON_DOTENV_DISABLED"]
            return runpy.run_path(ROOT / "sotto_site/settings.py")

    monkeypatch.chdir(tmp_path)
    return read


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("SOTTO_ADMIN_PASSWORD=$PATH", "$PATH"),
        ("SOTTO_ADMIN_PASSWORD=$$a${PATH}", "$$a${PATH}"),
        (r"SOTTO_ADMIN_PASSWORD=\$a\\$b\n", r"\$a\\$b\n"),
        ('SOTTO_ADMIN_PASSWORD=" a # b "', "a # b"),
        ("SOTTO_ADMIN_PASSWORD='a#b'  # quoted", "a#b"),
        ("SECRET_KEY_FALLBACKS=$old, $older $oldest", ["$old", "$older", "$oldest"]),
        ("SOTTO_MAX_TOOLS=", 512),
        ('SOTTO_MAX_TOOLS=" "', 512),
        ("SOTTO_MAX_TOOLS = 7", 7),
        ("SOTTO_MAX_TOOLS=7  # a few", 7),
        ("SOTTO_MAX_TOOLS=1e3", 1000),
        ("SOTTO_RETENTION_DAYS=", 0),
        ("SOTTO_RETENTION_DAYS=5e-1", 0.5),
        ("UPSTREAM_PROVIDER=vLLM", "vllm"),
    ],
)
def test_a_line_of_an_env_file_is_read_as_typed(read_env_file, bom, newline, line, expected):
    assert read_env_file(bom + line + newline)[line.split("=")[0].strip()] == expected


def test_a_copy_of_the_example_file_changes_no_setting(read_env_file):
    copied, empty = read_env_file((ROOT / ".env.example").read_text()), read_env_file("")
    assert [name for name in empty if name.isupper() and copied[name] != empty[name]] == []


def test_an_env_file_that_is_not_utf8_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHON_DOTENV_DISABLED")
    (tmp_path / ".env").write_text("SOTTO_LOG_LEVEL=info", encoding="utf-16")
    with pytest.raises(ImproperlyConfigured, match=r"\.env must be"):
        runpy.run_path(ROOT / "sotto_site/settings.py")


@pytest.mark.parametrize("scheme", ["mysql", "postgresql"])
def test_a_wrong_database_stops_the_start_with_one_line(site, scheme):
    url = f"{scheme}://sotto:hunter2-hunter2@127.0.0.1:{free_port()}/sotto"
    refused = site.run("serve", "--port", free_port(), DATABASE_URL=url)
    (line,) = refused.stderr.splitlines()
    assert (refused.returncode, "DATABASE_URL" in line, "hunter2" in line) == (1, True, False)


@pytest.mark.parametrize("name", ["SOTTO_API_KEY", "SOTTO_ADMIN_PASSWORD"])
def test_a_weak_secret_is_refused_behind_a_proxy(settings, name):
    setattr(settings, name, "password")
    refuse_weak_secrets("127.0.0.1")
    settings.SOTTO_HAS_PUBLIC_NAME = True
    with pytest.raises(ImproperlyConfigured, match=f"{name} is too weak.*ALLOWED_HOSTS"):
        refuse_weak_secrets("127.0.0.1")


def test_a_new_database_in_a_shared_folder_is_readable_by_its_owner_alone(site):
    (shared := site.folder / "shared").mkdir(0o755)
    site.variables["SOTTO_DATA_DIR"] = shared
    assert site.run("keys", "list").returncode == 0
    assert {file.stat().st_mode & 0o777 for file in shared.glob("sotto.sqlite3*")} == {0o600}
