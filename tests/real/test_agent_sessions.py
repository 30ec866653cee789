"""The sessions of Claude Code, Codex and opencode, each with a failed tool call, in a browser."""

import importlib.util
import re

import pytest
from playwright.sync_api import expect

from tests.support.environment import SHARED, free_port

pytestmark = pytest.mark.shared


@pytest.fixture
def agents():
    """Load the agents' driver, with a model that first reads a file which does not exist."""
    spec = importlib.util.spec_from_file_location("agents", SHARED / "real" / "coding_agents.py")
    driver = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(driver)
    do_the_job = driver.reply_to

    def reply_to(body):
        messages = body["messages"]
        results = [at for at, message in enumerate(messages) if message["role"] == "tool"]
        if results:
            rest = messages[: results[0] - 1] + messages[results[0] + 1 :]
            return do_the_job(body | {"messages": rest})
        if not body.get("tools"):
            return do_the_job(body)
        function = driver.call_for(body["tools"], 0, "missing.txt", "")
        call = {"id": "call_missing", "type": "function", "function": function}
        return {"role": "assistant", "reasoning_content": "", "content": None, "tool_calls": [call]}

    driver.reply_to = reply_to
    return driver


@pytest.mark.parametrize("name", ["claude", "codex default", "codex scripted", "opencode"])
def test_an_agents_work_is_one_page(agents, new_client, configure, server, admin_page, name):
    client, port, page = new_client(), free_port(), admin_page
    configure(UPSTREAM_BASE_URL=f"http://127.0.0.1:{port}/v1")
    assert agents.main(f"{client.url}/v1", client.key, str(port), name) == 0
    page.goto(f"{server}/admin/sessions/")
    expect(page.locator("[data-row]")).to_have_text([re.compile("^In .* change red to blue")])
    page.click("[data-row]")
    expect(page.locator(".review-tool")).to_have_count(4)
    expect(page.locator(".review-tool.sotto-bad")).to_contain_text(["missing.txt"])
    expect(page.locator("#problems a")).to_have_count(1)
    expect(page.locator(".review-from-user:visible")).to_have_count(1)
    expect(page.locator(".review-answer:visible")).to_contain_text("The file now says BLUE")
