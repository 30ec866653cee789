"""The tool kinds that come with Sotto: where each finds its tools, and how it binds one."""

import asyncio
import logging
import shutil
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db.models import QuerySet
from django.utils import timezone
from django.utils.module_loading import import_string

from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json
from sotto_app.core.plan import NearMiss, SkillChoice, SkillUse, ToolSpec
from sotto_app.models import ApiKey, McpServer, Memory, MemoryUser, Tool
from sotto_app.models.fields import UnreadableSecret, decrypt_secret
from sotto_app.models.tools import BUILT_IN_NAMES, HTTP_KIND, LOAD_SKILL, READ_SKILL_FILE
from sotto_app.runtime import demo
from sotto_app.services.platform.cache import Cached
from sotto_app.services.platform.database import in_thread
from sotto_app.services.skills.catalog import (
    UnreadableFile,
    list_skill_files,
    read_skill_file,
    read_skill_text,
)
from sotto_app.skills.skill import normalize_path
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.outbound import HttpTool, check_connection
from sotto_app.tools.python import PythonTool
from sotto_app.tools.redaction import redact_error
from sotto_app.tools.schemas import check_parameters
from sotto_app.tools.stigmem_node import DEFAULT_SOURCE, NAMESPACE_ROOT, StigmemNode
from sotto_app.tools.stigmem_tools import (
    SPECS,
    Retraction,
    StigmemTool,
    build_stigmem_tools,
    retract_all,
)
from sotto_app.tools.tool import (
    MAX_RESULT_BYTES,
    ToolContext,
    ToolError,
    ToolKind,
    ToolListing,
    ToolSource,
)

if TYPE_CHECKING:
    from sotto_app.tools.mcp import McpHttpServer, McpStdioServer, McpTool

logger = logging.getLogger(__name__)

MCP_KIND = "mcp"
MEMORY_KIND = "memory"
DEFAULT_MEMORY = "default"  # The shared memory whose facts are in no namespace.
ERASURE_SECONDS = 60
MAX_LISTED_FILES = 40
MAX_DESCRIPTION_CHARACTERS = 300
_NOTICE_CHARACTERS = 100  # Room for the notice that a file has more to read.


class HttpKind(ToolKind):
    """An endpoint that is defined in the admin or the management API."""

    label = "HTTP"

    def bind(self, spec: ToolSpec, context: ToolContext) -> HttpTool:
        return HttpTool(spec, context.source.url, context.source.read_headers(), context.policy)

    def build_health_checks(self, policy: AddressPolicy) -> dict[str, Awaitable[str]]:
        tools = Tool.objects.filter(kind=HTTP_KIND, enabled=True, withdrawn=False)
        return {f"Tool {tool.name}": _check_endpoint(tool.source, policy) for tool in tools}


async def _check_endpoint(source: ToolSource, policy: AddressPolicy) -> str:
    """Check that the secret headers can be decrypted and that the host accepts connections."""
    source.read_headers()
    await check_connection(source.url, policy)
    return "Its host accepts connections. No request was sent."


class PythonKind(ToolKind):
    """A function that SOTTO_PYTHON_TOOLS names."""

    label = "Python"

    def bind(self, spec: ToolSpec, context: ToolContext) -> PythonTool:
        return replace(_import_tool(context.source.name), spec=spec)

    def list_tools(self, policy: AddressPolicy) -> list[ToolListing]:
        try:
            specs = {path: _import_tool(path).spec for path in settings.SOTTO_PYTHON_TOOLS}
        except ToolError as error:
            raise ImproperlyConfigured(f"SOTTO_PYTHON_TOOLS: {error}") from None
        return [ToolListing(specs)]

    def build_health_checks(self, policy: AddressPolicy) -> dict[str, Awaitable[str]]:
        return {f"Function {path}": _check_import(path) for path in settings.SOTTO_PYTHON_TOOLS}

    def describe_source(self, source: ToolSource) -> str:
        return f"Python: {source.name}"

    def explain_withdrawn(self, source: ToolSource) -> str:
        return "It is no longer in SOTTO_PYTHON_TOOLS."


def _import_tool(path: str) -> PythonTool:
    """Import the function at a dotted path as a tool, or raise ToolError.

    The path is checked against the settings, so that no database row can name code to run.
    """
    if path not in settings.SOTTO_PYTHON_TOOLS:
        raise ToolError(f"'{path}' is not in this process's SOTTO_PYTHON_TOOLS.")
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        # A module beside `.env` needs no installing. Last on the path, it shadows nothing.
        sys.path.append(working_directory)
    try:
        return PythonTool.from_function(import_string(path))
    except Exception as error:  # Importing runs the operator's own code.
        reason = str(error).partition("\n")[0]
        raise ToolError(f"'{path}' cannot be used. {type(error).__name__}: {reason}") from None


async def _check_import(path: str) -> str:
    _import_tool(path)
    return "It can be imported."


class McpKind(ToolKind):
    """The tools of an MCP server in the admin, or of a command in SOTTO_MCP_SERVERS."""

    label = "MCP"

    def bind(self, spec: ToolSpec, context: ToolContext) -> "McpTool":
        from sotto_app.tools.mcp import McpTool

        source = context.source
        server = _bind_server(source, context.policy)
        return McpTool(spec, server, source.name, source.server_name, context.sessions)

    def list_tools(self, policy: AddressPolicy) -> Iterator[ToolListing]:
        """List the tools of each stdio server. A server with a URL is listed from the admin."""
        for name in settings.SOTTO_MCP_SERVERS:
            try:
                listing = _list_stdio_tools(name, policy)
            except ToolError as error:
                reason = str(error).partition("\n")[0]
                raise ImproperlyConfigured(f"SOTTO_MCP_SERVERS: '{name}': {reason}") from None
            if listing:
                yield listing
        for server in McpServer.objects.filter(url="").exclude(name__in=settings.SOTTO_MCP_SERVERS):
            yield ToolListing({}, server.name)

    def build_health_checks(self, policy: AddressPolicy) -> dict[str, Awaitable[str]]:
        servers = {name: McpServer(name=name) for name in settings.SOTTO_MCP_SERVERS}
        servers |= {server.name: server for server in McpServer.objects.exclude(url="")}
        checks: dict[str, Awaitable[str]] = {}
        for name, server in servers.items():
            tools = Tool.objects.filter(server__name=name, enabled=True, withdrawn=False)
            enabled = set(tools.values_list("source_name", flat=True))
            checks[f"MCP server {name}"] = _check_server(server, enabled, policy)
        return checks

    def describe_source(self, source: ToolSource) -> str:
        return f"MCP: {source.server_name}"

    def explain_withdrawn(self, source: ToolSource) -> str:
        return f"The MCP server '{source.server_name}' no longer has it."


def list_server_tools(server: McpServer, policy: AddressPolicy) -> ToolListing:
    """Ask a server for its tools, and record when it answered. Raise ToolError if it fails."""
    from sotto_app.tools.mcp import discover_tools

    try:
        bound_server = _bind_server(server.source, policy)
    except UnreadableSecret as error:
        raise ToolError(str(error)) from None
    specs, skipped = {}, {}
    for tool in asyncio.run(discover_tools(bound_server)):
        try:
            check_parameters(tool.spec.parameters)
            specs[make_storable(tool.remote_name)] = tool.spec
        except ValueError as error:
            skipped[tool.spec.name] = make_storable(str(error))
    server.discovered_at = timezone.now()
    server.save(update_fields=["discovered_at"])
    # A remote server's tools stay disabled until an administrator chooses them.
    return ToolListing(specs, server.name, enabled=not server.url, skipped=skipped)


def _list_stdio_tools(name: str, policy: AddressPolicy) -> ToolListing | None:
    """List the tools of a server in the settings. Return None if it fails but has worked before."""
    declared = settings.SOTTO_MCP_SERVERS[name]
    command, path = declared["command"], declared.get("env", {}).get("PATH")
    if "cwd" not in declared and not shutil.which(command, path=path):
        raise ToolError(f"There is no program '{command}'. Its arguments belong in \"args\".")
    server, _ = McpServer.objects.get_or_create(name=name)
    if server.url:
        raise ToolError("A server in the admin has this name. Choose another.")
    try:
        listing = list_server_tools(server, policy)
    except ToolError as error:
        if server.discovered_at is None:
            raise
        # A temporary failure of one server must not keep the whole gateway from starting.
        logger.warning("The MCP server %s keeps the tools it last listed. %s", name, error)
        return None
    for tool_name, reason in listing.skipped.items():
        logger.warning("The MCP server %s's tool %r is left out. %s", name, tool_name, reason)
    return listing


def _bind_server(source: ToolSource, policy: AddressPolicy) -> "McpHttpServer | McpStdioServer":
    """Return the connection details of a server: its URL, or else its command in the settings."""
    from sotto_app.tools.mcp import McpHttpServer, McpStdioServer

    for module in ("mcp.client.streamable_http", "mcp.client.sse"):
        import_module(module)  # Else the SDK would load on the event loop.
    if source.url:
        return McpHttpServer(source.url, source.read_headers(), policy)
    if source.server_name not in settings.SOTTO_MCP_SERVERS:
        raise ToolError(f"'{source.server_name}' is not in this process's SOTTO_MCP_SERVERS.")
    return McpStdioServer(**settings.SOTTO_MCP_SERVERS[source.server_name])


async def _check_server(server: McpServer, enabled: set[str], policy: AddressPolicy) -> str:
    """Check that the server still lists every tool that is enabled."""
    from sotto_app.tools.mcp import discover_tools

    tools = await discover_tools(_bind_server(server.source, policy))
    listed = {tool.remote_name for tool in tools}
    if missing := enabled - listed:
        raise ToolError(f"It no longer has {', '.join(sorted(missing))}. List its tools again.")
    return f"It lists {len(listed)} tools, of which {len(enabled)} are on."


_saved_memory = Cached(Memory.objects.first, Tool.cache_topic)


class MemoryKind(ToolKind):
    """Five tools over the Stigmem node that the settings or the admin name."""

    label = "Memory"
    needs_grant = False  # A key reaches only its own memory, or the one that it is set to share.

    def bind(self, spec: ToolSpec, context: ToolContext) -> StigmemTool:
        node = _build_node(_saved_memory.now(), context.policy)
        tools = build_stigmem_tools(replace(node, namespace=_choose_namespace(context)))
        return replace(tools[context.source.name], spec=spec)

    def list_tools(self, policy: AddressPolicy) -> list[ToolListing]:
        if not Memory.is_on():
            return [ToolListing({})]
        return [ToolListing({spec.name: spec for spec in SPECS})]

    def build_health_checks(self, policy: AddressPolicy) -> dict[str, Awaitable[str]]:
        if not Memory.is_on():
            return {}
        return {"Memory": _check_node(Memory.objects.first(), policy)}

    def explain_withdrawn(self, source: ToolSource) -> str:
        return "Memory is off. Set STIGMEM_URL, or turn it on in the admin."


def _choose_namespace(context: ToolContext) -> str:
    """Return the namespace of the memory that a call uses, and note its user for an erasure."""
    shared = ""
    if context.key_id:
        shared = ApiKey.objects.get(pk=context.key_id).shared_memory
    user, _ = MemoryUser.objects.get_or_create(
        key_id=context.key_id,
        end_user_digest=MemoryUser.compute_digest(context.end_user),
        shared_memory=shared,
        erased=False,
    )
    if shared == DEFAULT_MEMORY:
        return ""
    if shared:
        return f"shared-{shared}"
    return user.namespace.hex


@dataclass(slots=True)
class MemoryErasure:
    """What an erasure did with memory facts."""

    retracted: int = 0
    not_removed: list[str] = field(default_factory=list)  # A sentence for each thing that stays.


def erase_memories(users: QuerySet[MemoryUser], policy: AddressPolicy) -> MemoryErasure:
    """Cut users off from their own memories at once, then have the node retract the facts.

    If the node fails, a row stays as `erased`, so that the same erasure can be tried again.
    """
    erasure = MemoryErasure()
    users.update(erased=True)
    for user in users.filter(erased=True):
        if user.shared_memory:
            erasure.not_removed.append(
                f"Any facts that they added to the shared memory '{user.shared_memory}', which "
                "does not record who added a fact."
            )
            user.delete()
            continue
        facts = f"The facts under {NAMESPACE_ROOT}{user.namespace.hex}:"
        progress = Retraction()
        if failure := _retract_memory(user, policy, progress):
            erasure.not_removed.append(
                f"{facts} on the Stigmem node. Sotto no longer reads them, but could not retract "
                f"them all, so erase again later. {failure}"
            )
        else:
            user.delete()
        erasure.retracted += progress.retracted
        if progress.has_history and not failure:
            erasure.not_removed.append(_describe_history(facts, progress))
    return erasure


def _retract_memory(user: MemoryUser, policy: AddressPolicy, progress: Retraction) -> str:
    """Retract the facts of a user's own memory. Return why that failed, or else ""."""
    try:
        node = replace(_build_node(Memory.objects.first(), policy), namespace=user.namespace.hex)
    except (ToolError, UnreadableSecret) as error:
        return str(error)
    try:
        asyncio.run(asyncio.wait_for(retract_all(node, progress), ERASURE_SECONDS))
    except TimeoutError:
        return f"The node took over {ERASURE_SECONDS} seconds."
    except ToolError as error:
        return redact_error(str(error), node.secrets)[:500]
    return ""


def _describe_history(facts: str, progress: Retraction) -> str:
    text = f"{facts} in the Stigmem node's log, since a node cannot delete."
    if progress.is_complete:
        return f"{text} They are retracted, and Sotto no longer reads them."
    return f"{text} Sotto no longer reads them, but the oldest are not retracted."


def _build_node(memory: Memory | None, policy: AddressPolicy) -> StigmemNode:
    """Return a client for the node in the settings, or else for the node saved in the admin.

    Only the admin's node is held to the address policy, like any URL that is entered there.
    """
    if settings.STIGMEM_URL:
        source = settings.STIGMEM_SOURCE_ENTITY or DEFAULT_SOURCE
        return StigmemNode(settings.STIGMEM_URL, settings.STIGMEM_API_KEY, source)
    if memory is None or not memory.url:
        raise ToolError("Memory is off here. Set STIGMEM_URL for every process, workers too.")
    source = memory.source_entity or DEFAULT_SOURCE
    return StigmemNode(memory.url, decrypt_secret(memory.sealed_api_key), source, policy)


async def _check_node(memory: Memory | None, policy: AddressPolicy) -> str:
    """Check that the node answers a query for one fact."""
    node = _build_node(memory, policy)
    try:
        await node.list_facts(1)
    except ToolError as error:
        raise ToolError(redact_error(str(error), node.secrets)[:500]) from None
    except (KeyError, TypeError):
        raise ToolError("What answers at this URL is not a Stigmem node.") from None
    return "The Stigmem node answers."


class SkillKind(ToolKind):
    """Built-in tools that read a skill's files, or load a skill that nearly fired.

    Both reach only the skill versions in the run's plan, which its key was allowed when it began.
    """

    label = "Skills"
    is_built_in = True

    def bind(self, spec: ToolSpec, context: ToolContext) -> PythonTool:
        return PythonTool(spec, partial(in_thread, _FUNCTIONS[spec.name], context))

    def provides(self, spec: ToolSpec) -> bool:
        return spec.name in BUILT_IN_NAMES


def build_skill_tool_specs(
    skills: SkillChoice, files: Mapping[str, Sequence[str]]
) -> list[ToolSpec]:
    """Return the specs of the skill tools that have something to give. `files` is by skill name.

    `load_skill` goes last: it changes with each message, and a provider caches what comes before.
    """
    specs = []
    if any(files.values()):
        lines = ["Read a text file that is attached to a skill."]
        lines += [f"{s.name}: {format_paths(files[s.name])}" for s in skills.fired if files[s.name]]
        arguments = {
            "skill": {"type": "string", "description": "The skill's name."},
            "path": {"type": "string", "description": "Such as references/guide.md."},
            "start": {"type": "integer", "minimum": 0, "description": "Characters to skip."},
        }
        specs.append(_build_spec(READ_SKILL_FILE, lines, arguments, ["skill", "path"]))
    if misses := skills.near_misses:
        lines = ["Get the instructions of one of these skills, if it suits the request."]
        lines += [f"{m.name}: {m.description[:MAX_DESCRIPTION_CHARACTERS]}" for m in misses]
        name = {"type": "string", "enum": [miss.name for miss in misses]}
        specs.append(_build_spec(LOAD_SKILL, lines, {"name": name}, ["name"]))
    return specs


def _build_spec(name: str, lines: list[str], properties: Json, required: list[str]) -> ToolSpec:
    """Return a read-only tool's spec. Its description is the first line, then a bullet list."""
    parameters: Json = {"type": "object", "properties": properties, "required": required}
    parameters["additionalProperties"] = False
    return ToolSpec(name, "\n- ".join(lines), parameters, read_only=True, retry_safe=True)


def _load_skill(context: ToolContext, name: str) -> str:
    """Return a skill's instructions, with its files' paths if the model can read files."""
    version = _find_skill(context.skills, name).version
    text = context.skill_prompt.format(name=name, text=read_skill_text(name, version) or "")
    if READ_SKILL_FILE in context.offered_tools and (files := list_skill_files(name, version)):
        return f"{text}\n\nIts files, for {READ_SKILL_FILE}: {format_paths(files)}"
    return text


def _read_skill_file(context: ToolContext, skill: str, path: str, start: float = 0) -> str:
    """Return as much of a skill's text file as fits in one result, from character `start`."""
    version = _find_skill(context.skills, skill).version
    try:
        text = read_skill_file(skill, version, normalize_path(path))
    except UnreadableFile as error:
        raise ToolError(f"This file cannot be read. {error}") from None
    if text is None:
        files = format_paths(list_skill_files(skill, version), 10 * MAX_LISTED_FILES)
        raise ToolError(f"{skill} has no such file. Its files: {files or 'none'}")
    limit = context.result_characters or MAX_RESULT_BYTES
    end = int(start) + max(limit - _NOTICE_CHARACTERS, _NOTICE_CHARACTERS)
    part = text[int(start) : end]
    if end < len(text):
        part += f"\n[The file has {len(text)} characters. For more, call again with start={end}.]"
    return part


_FUNCTIONS: dict[str, Callable[..., str]] = {
    LOAD_SKILL: _load_skill,
    READ_SKILL_FILE: _read_skill_file,
}


def _find_skill(skills: SkillChoice, name: str) -> SkillUse | NearMiss:
    """Return the named skill if it fired or nearly fired, and raise ToolError otherwise."""
    candidates: list[SkillUse | NearMiss] = [*skills.fired, *skills.near_misses]
    for skill in candidates:
        if skill.name == name:
            return skill
    raise ToolError(f"The skill must be one of: {', '.join(skill.name for skill in candidates)}.")


def format_paths(paths: Sequence[str], limit: int = MAX_LISTED_FILES) -> str:
    """Join the first `limit` paths with commas, and say how many more there are."""
    text = ", ".join(paths[:limit])
    if len(paths) > limit:
        text += f", and {len(paths) - limit} more"
    return text


class DemoKind(ToolKind):
    """The `demo` model's one built-in tool."""

    label = "Demo"
    is_built_in = True

    def bind(self, spec: ToolSpec, context: ToolContext) -> PythonTool:
        return PythonTool(spec, demo.count_words)

    def provides(self, spec: ToolSpec) -> bool:
        return spec == demo.TOOL
