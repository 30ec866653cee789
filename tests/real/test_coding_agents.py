"""Claude Code, Codex and opencode each read, edit and run through Sotto, to a scripted model."""

import json
import re
import runpy
import subprocess
import sys

import pytest

from sotto_app.api.bodies import get_request_limits
from sotto_app.core.dialects.client.messages import MessagesDialect
from tests.support.claude import Claude, find_objections, text, think, use
from tests.support.environment import ROOT, SHARED, clean_environment, free_port

pytestmark = pytest.mark.shared


def test_every_agent_does_its_job(new_client, configure):
    """The first run installs the agents into the user's cache."""
    client, port = new_client(), free_port()
    configure(UPSTREAM_BASE_URL=f"http://127.0.0.1:{port}/v1")
    script = SHARED / "real" / "coding_agents.py"
    command = [sys.executable, script, f"{client.url}/v1", client.key, str(port)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=clean_environment()
    )
    assert done.stdout.endswith("20 passed, 0 failed\n"), done.stdout + done.stderr


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_the_manuals_recipe_works(new_client, configure, agent):
    """The recipe's settings replace those of the script, which keeps the agent off the network."""
    client, port = new_client(), free_port()
    configure(UPSTREAM_BASE_URL=f"http://127.0.0.1:{port}/v1")
    recipes = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
    (recipe,) = (each for each in recipes if re.search(rf"(^| ){agent}( |$)", each, re.MULTILINE))
    recipe = recipe.replace("http://127.0.0.1:8088", client.url).replace("sk-sotto-...", client.key)
    program = f'{agent}() {{ printf "%s\\0" "$@" --; env -0; }}\n{recipe}'
    shown = subprocess.check_output(["bash", "-c", program], env={}, text=True).split("\0")
    arguments, variables = shown[: shown.index("--")], shown[shown.index("--") + 1 : -1]

    script = runpy.run_path(SHARED / "real" / "coding_agents.py")
    pattern, words, quiet = script[agent]("http://127.0.0.1:1/v1", "unused")
    words = [word for word in words if "model_provider" not in word]
    variables = quiet | dict(
        each.split("=", 1) for each in variables if not each.startswith("PWD=")
    )
    script["RUNS"]["recipe"] = lambda *_: (pattern, [words[0], *arguments, *words[1:]], variables)
    assert script["main"](f"{client.url}/v1", client.key, port, "recipe") == 0


def test_claude_code_does_its_job_with_a_strict_claude_behind(new_client, configure, upstream):
    """The script's model decides each reply, and the strict upstream checks each request."""
    configure(UPSTREAM_PROVIDER="anthropic")
    script = runpy.run_path(SHARED / "real" / "coding_agents.py")

    def reply(body):
        asked = MessagesDialect().parse(body, {}, get_request_limits())
        said = script["reply_to"]({"messages": asked.messages, "tools": asked.tools})
        blocks = [think(said["reasoning_content"])]
        for made in said.get("tool_calls", ()):
            function = made["function"]
            blocks.append(use(function["name"], made["id"], **json.loads(function["arguments"])))
        return Claude(*blocks) if len(blocks) > 1 else Claude(*blocks, text(said["content"]))

    upstream.script, client = reply, new_client()
    assert script["main"](f"{client.url}/v1", client.key, free_port(), "claude") == 0
    assert not [each for body in upstream.bodies for each in find_objections(body)]
    assert "anthropic-beta" in upstream.seen[-1].headers
    assert think(script["THOUGHT"])["signature"] in upstream.seen[-1].raw.decode()
