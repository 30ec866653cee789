"""Registering a scripted server as a tool, and reading what a model was sent about tools."""

import json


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
