"""The manual's examples run, its links resolve, and it lists every setting and command."""

import re
import subprocess
import sys

import pytest

from tests.support.docs import list_commands, list_examples, list_variables, run_example
from tests.support.environment import ROOT, clean_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = ["README.md", "docs/thinking.md", "docs/library.md"]


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_examples_run(sotto, page):
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    program = program.replace("http://127.0.0.1:8088", sotto.url).replace("YOUR_KEY", sotto.key)
    client = clean_environment(OPENAI_BASE_URL=f"{sotto.url}/v1", OPENAI_API_KEY=sotto.key)
    command = [sys.executable, "-c", program]
    ran = subprocess.run(command, cwd=ROOT, env=client, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "The answer is four." in ran.stdout


def test_the_tutorial_prints_what_it_shows(site):
    server = site.serve()
    tutorial = (ROOT / "docs/tutorial.md").read_text().replace("http://127.0.0.1:8088", server.url)
    printed = ""
    for language, code in list_examples(tutorial, "sh", "python", "text"):
        if language == "text":
            assert code.strip() in printed
        else:
            printed = run_example(site, language, code, KEY=server.client.key)


def test_the_offline_example_runs(site):
    printed = run_example(site, "python", (ROOT / "examples/offline.py").read_text())
    assert "We have 31 jars." in printed


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_variable_is_documented():
    documented = set(re.findall(r"`([A-Z_]+)`", (ROOT / "docs/configuration.md").read_text()))
    assert list_variables() - documented == set()


def test_the_command_reference_has_exactly_the_commands_and_their_options():
    reference = (ROOT / "docs/commands.md").read_text()
    documented = {}
    for command, section in re.findall(r"^## `sotto (.*?)`$(.*?)(?=^## )", reference, re.M | re.S):
        first_cells = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.M))
        documented[command] = set(re.findall(r"`(-[\w-]+)", first_cells))
    assert documented == list_commands()


def test_every_path_on_the_architecture_page_exists():
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    folders = [ROOT, ROOT / "sotto_app", ROOT / "tests/releases"]
    assert paths
    assert [path for path in paths if not any((f / path).exists() for f in folders)] == []
