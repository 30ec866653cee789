"""A newcomer's first minutes, with nothing configured but what each test says."""

import json
import re
import subprocess

import openai
import pytest

from sotto_app import __version__
from tests.support.browser import sign_in
from tests.support.client import Client, user


@pytest.fixture
def unconfigured(site):
    site.variables = {}
    return site


def find_printed(server, label):
    return re.search(rf"^ +{label} +(\S+)$", server.output, re.MULTILINE)[1]


@pytest.mark.parametrize("argument", ["--version", "version"])
def test_the_command_gives_sottos_version_and_not_djangos(unconfigured, argument):
    assert unconfigured.run(argument).stdout == f"{__version__}\n"


def test_pages_name_an_icon_so_that_a_browser_asks_for_no_missing_one(sotto):
    icon = re.search(r'<link rel="icon" href="(.+?)"', sotto.get("/admin/login/").text)[1]
    assert sotto.get(icon).headers["Content-Type"].startswith("image/svg+xml")


def test_the_printed_curl_line_gets_the_demo_and_credentials_are_shown_once(unconfigured):
    server = unconfigured.serve("--no-worker")
    line = re.search(r"^ +(curl .*)$", server.output, re.MULTILINE)[1]
    reply = json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)
    assert "scripted" in reply["choices"][0]["message"]["content"]
    assert "Your message has 1 word." in reply["choices"][0]["message"]["content"]

    key = find_printed(server, "API key")
    server.kill()
    again = unconfigured.serve("--no-worker")
    assert key not in again.output and "Password" not in again.output
    with Client(again.url, key) as client:
        steps = client.get(f"/api/runs/{client.chat(model='demo').run_id}/").json()["steps"]
        refused = client.chat(model="gpt-4o")
    kinds = [s["type"] for s in steps if s["type"] in ("thinking", "tool_result", "answer")]
    assert kinds == ["thinking", "tool_result", "thinking", "answer"]
    assert "UPSTREAM_BASE_URL" in refused.error["message"]


def test_a_newcomer_asks_edits_a_skill_and_reads_the_run(unconfigured, upstream, browser_page):
    server, page = unconfigured.serve(UPSTREAM_BASE_URL=upstream.url), browser_page
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=find_printed(server, "API key"))
    request = {"model": "any", "messages": [user("Please review this pull request.")]}
    message = client.chat.completions.create(**request).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "The answer is four.")

    sign_in(page, server.url, password=find_printed(server, "Password"))
    assert "Times" not in page.evaluate("getComputedStyle(document.body).fontFamily")
    page.click("a[href='/admin/sotto_app/skill/']")
    page.get_by_role("link", name="code-review").first.click()
    page.fill("[name=body]", "Always ask for a changelog entry.")
    page.click("[name=_publish]")
    page.click("[name=publish]")
    page.get_by_text("Published code-review as version").wait_for()

    reply = client.chat.completions.with_raw_response.create(**request)
    assert "Always ask for a changelog entry." in upstream.bodies[-1]["messages"][0]["content"]
    page.goto(f"{server.url}/admin/sotto_app/run/{reply.headers['X-Sotto-Run-Id']}/")
    text = page.text_content("body")
    assert all(part in text for part in ("code-review", "Let me see.", "The answer is four."))
