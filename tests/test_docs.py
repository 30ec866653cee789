"""The manual's Python examples run, its links lead somewhere, and it lists every setting."""

import re
import subprocess
import sys

import pytest

from tests.releases.names import variables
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
    assert "The answer is four." in ran.stdout, ran.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_variable_is_documented():
    documented = set(re.findall(r"`([A-Z_]+)`", (ROOT / "docs/configuration.md").read_text()))
    assert variables() - documented == set()
