"""The catalogue as MCP tools. It keeps no session, so any process can answer any request."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import wraps
from typing import Annotated, Any

from asgiref.sync import async_to_sync, sync_to_async
from django.http import HttpRequest, HttpResponse
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from pydantic import Field

from sotto_app.core.messages import Json
from sotto_app.services.access.keys import Caller
from sotto_app.services.skills import sharing
from sotto_app.services.skills.catalog import UnreadableFile, list_skill_files
from sotto_app.services.skills.catalog import read_skill_file as read_file
from sotto_app.services.skills.trials import try_request
from sotto_app.skills.skill import Skill, normalize_path

MAX_FOUND = 5
PAGE_SIZE = 100
PART_CHARACTERS = 50_000

_caller: ContextVar[Caller | None] = ContextVar("caller")
_server = MCPServer(
    "sotto",
    instructions="Call find_skills before a task, and follow read_skill for one that fits.",
    log_level="WARNING",
)


def _add_tool(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Register a function that runs on the request's own thread, which may query the database."""

    @wraps(function)
    async def call(**arguments: Any) -> Any:
        return await sync_to_async(function)(**arguments)

    return _server.tool(annotations=ToolAnnotations(read_only_hint=True))(call)


@_add_tool
def find_skills(request: Annotated[str, Field(min_length=1, max_length=20_000)]) -> Json:
    """Rank the team's skills for a request, given in the user's words. `fits` marks a match."""
    caller = _caller.get()
    if not (shared := sharing.list_shared(caller)):
        return {"skills": []}
    # A visitor must not be able to spend on an embedding model.
    trial = try_request(request, limit=MAX_FOUND, among=frozenset(shared), by_words=not caller)
    matches = (match for match in trial.matches if match.skill.name in shared)
    return {"skills": [_summarize(match.skill) | {"fits": match.fired} for match in matches]}


@_add_tool
def list_skills(start: Annotated[int, Field(ge=0)] = 0) -> Json:
    """List the skills by name, 100 at a time."""
    entries = list(sharing.list_shared(_caller.get()).values())
    page = entries[start : start + PAGE_SIZE]
    return {"total": len(entries), "skills": [_summarize(entry.skill) for entry in page]}


@_add_tool
def read_skill(name: str) -> Json:
    """Get a skill's instructions, and the paths of its files."""
    skill = _find_skill(name)
    files = list_skill_files(name, skill.version)
    return _summarize(skill) | {"instructions": skill.body, "files": files}


@_add_tool
def read_skill_file(skill: str, path: str, start: Annotated[int, Field(ge=0)] = 0) -> str:
    """Read the text of one of a skill's files, from the character `start`."""
    try:
        text = read_file(skill, _find_skill(skill).version, normalize_path(path))
    except UnreadableFile as error:
        raise ToolError(f"This file cannot be read. {error}") from None
    if text is None:
        raise ToolError("The skill has no such file. read_skill lists its files.")
    if (end := start + PART_CHARACTERS) < len(text):
        return f"{text[start:end]}\n[For more, call again with start={end}.]"
    return text[start:]


def _find_skill(name: str) -> Skill:
    entry = sharing.list_shared(_caller.get()).get(name)
    if entry is None:
        raise ToolError("There is no such skill in this catalogue. Try find_skills.")
    return entry.skill


def _summarize(skill: Skill) -> Json:
    return {"name": skill.name, "description": sharing.describe(skill)}


def answer(request: HttpRequest, caller: Caller | None) -> HttpResponse:
    """Pass one request through the SDK. Django has checked its host and its size."""
    return async_to_sync(_answer)(request.scope, request.body, caller)  # type: ignore[attr-defined]


async def _answer(scope: Json, body: bytes, caller: Caller | None) -> HttpResponse:
    _caller.set(caller)
    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    _server.streamable_http_app(
        json_response=True, stateless_http=True, transport_security=unchecked
    )
    manager, response = _server.session_manager, HttpResponse()
    unread = [{"type": "http.request", "body": body}]

    async def receive() -> Json:
        if not unread:
            await asyncio.Future()  # The SDK is waiting for a disconnection.
        return unread.pop()

    async def send(message: Any) -> None:
        if message["type"] == "http.response.start":
            response.status_code = message["status"]
            for name, value in message["headers"]:
                response[name.decode()] = value.decode()
        else:
            response.write(message.get("body", b""))

    async with manager.run():
        await manager.handle_request(scope, receive, send)
    return response
