"""Importing a skill with scripts, and having the scripted model run them."""

import io
import json
import zipfile
from base64 import b64encode

from tests.support.environment import missing
from tests.support.tools import results
from tests.support.upstream import Say, call


def require_sandbox():
    from sotto_app.services.tools.scripts import explain_no_sandbox  # It needs Django set up.

    if problem := explain_no_sandbox():
        missing(f"A sandbox ({problem})")


def import_skill(client, files, name="kit"):
    packed = io.BytesIO()
    head = f"---\nname: {name}\ndescription: Has scripts.\n---\nRun them."
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in ({"SKILL.md": head} | files).items():
            archive.writestr(f"{name}/{path}", content)
    assert client.post("/api/skills/import/", content=packed.getvalue()).status_code == 200


def enable_scripts(client, name="kit"):
    response = client.patch(f"/api/skills/{name}/", json={"scripts_enabled": True})
    assert response.json()["scripts_enabled"] is True, response.text


def run_script(script, *args, skill="kit", **more):
    made = call("run_skill_script", skill=skill, script=script, args=args, **more)
    return Say(tool_calls=[made])


def attach(text, files):
    parts = [{"type": "text", "text": text}]
    for name, data in files.items():
        url = f"data:application/octet-stream;base64,{b64encode(data).decode()}"
        parts.append({"type": "file", "file": {"filename": name, "file_data": url}})
    return [{"role": "user", "content": parts}]


def converse(client, upstream, *calls, messages="Go.", skill="kit"):
    """Make the calls in one run. Return the run's id, and then each result."""
    upstream.will(*calls, Say("Done."))
    answer = client.chat(messages, skills=[skill])
    assert answer.content == "Done.", answer.error
    return answer.run_id, *map(json.loads, results(upstream.bodies[-1]))
