"""The package works away from its checkout, with only the dependencies that it declares."""

import subprocess
import sys

import pytest

from tests.support.environment import ROOT

pytestmark = pytest.mark.installs


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def build_wheel(folder):
    run_uv("build", "--out-dir", folder, ROOT)  # by way of the source distribution
    return next(folder.glob("*.whl"))


def get_repository_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, get_repository_url])
def test_an_installed_sotto_has_its_templates_styles_and_starter_skills(site, tmp_path, source):
    home, package = tmp_path / "venv", source(tmp_path / "dist")
    run_uv("venv", "--python", sys.executable, home)
    run_uv("pip", "install", "--python", home, "--constraint", ROOT / "requirements.txt", package)
    site.command = [home / "bin" / "sotto"]
    client = site.serve().client
    assert "code-review" in client.chat("Please review my pull request", model="demo").content
    assert "/static/sotto/sotto.css" in client.get("/admin/login/").text
    assert client.get("/static/sotto/sotto.css").is_success
    assert client.get("/api/schema/").is_success
