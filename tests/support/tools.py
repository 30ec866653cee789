"""Registering a scripted server as a tool, and reading what a model was sent about tools."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

from tests.support.environment import ROOT

MCP_SCRIPT = str(ROOT / "tests/tools/mcp_server.py")


@contextmanager
def mcp_over_http(*features):
    """Start an MCP server that uses the official SDK, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number = listener.fileno()
        with subprocess.Popen(
            [sys.executable, MCP_SCRIPT, str(number)],
            pass_fds=[number],
            env=os.environ | dict.fromkeys(features, "1"),
        ) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            finally:
                process.kill()


def add_tool(client, server, name="look", **fields):
    response = client.post(
        "/api/tools/", json={"name": name, "url": f"{server.origin}/{name}"} | fields
    )
    assert response.status_code == 201, response.text
    return response.json()


def offered(body):
    return [tool["function"]["name"] for tool in body.get("tools", [])]


def results(body):
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


def error_in(result):
    return json.loads(result)["error"]
