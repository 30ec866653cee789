"""Giving a row to each tool that is defined elsewhere, so that it can be flagged and attached.

A row outlives its definition, so that a tool which comes back still needs its approval.
"""

import asyncio
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.utils import timezone

from sotto_app.core.equipment import ToolSpec
from sotto_app.models import McpServer, Memory, Skill, Tool
from sotto_app.models.fields import UnreadableSecret, storable
from sotto_app.models.tools import BUILT_IN_NAMES, NAME_LENGTH
from sotto_app.services import cache
from sotto_app.services.tools.binding import bind_server, python_tool
from sotto_app.services.tools.policy import address_policy, listens_on_loopback
from sotto_app.tools.mcp import discover_tools
from sotto_app.tools.schemas import check_parameters
from sotto_app.tools.stigmem.specs import SPECS
from sotto_app.tools.tool import ToolError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Discovery:
    listed: int
    new: int
    left_out: dict[str, str] = field(default_factory=dict)  # by name, with the reason


def register_declared() -> None:
    """At each start: the tools that the settings declare. Raises ImproperlyConfigured."""
    try:
        functions = {path: python_tool(path).spec for path in settings.SOTTO_PYTHON_TOOLS}
    except ToolError as error:
        raise ImproperlyConfigured(f"SOTTO_PYTHON_TOOLS: {error}") from None
    register_memory()
    _register(functions, Tool.Kind.PYTHON)
    for name in settings.SOTTO_MCP_SERVERS:
        try:
            _register_command(name)
        except ToolError as error:
            reason = str(error).partition("\n")[0]
            raise ImproperlyConfigured(f"SOTTO_MCP_SERVERS: '{name}': {reason}") from None
    for server in McpServer.objects.filter(url="").exclude(name__in=settings.SOTTO_MCP_SERVERS):
        _register({}, Tool.Kind.MCP, server)


def register_memory() -> None:
    _register({spec.name: spec for spec in SPECS} if Memory.is_on() else {}, Tool.Kind.MEMORY)
    cache.changed(Skill.cache_topic)  # The starter skill fires only while memory is on.


def _register_command(name: str) -> None:
    declared = settings.SOTTO_MCP_SERVERS[name]
    command, path = declared["command"], declared.get("env", {}).get("PATH")
    if "cwd" not in declared and not shutil.which(command, path=path):
        raise ToolError(f"There is no program '{command}'. Its arguments belong in \"args\".")
    server, _ = McpServer.objects.get_or_create(name=name)
    if server.url:
        raise ToolError("A server in the admin has this name. Choose another.")
    try:
        for tool, reason in discover(server).left_out.items():
            logger.warning("The MCP server %s's tool %r is left out. %s", name, tool, reason)
    except ToolError as error:
        if server.discovered_at is None:
            raise
        # It has worked before, so its bad moment should not keep the whole gateway down.
        logger.warning("The MCP server %s keeps the tools it last listed. %s", name, error)


def discover(server: McpServer) -> Discovery:
    """Ask a server for its tools. Raises ToolError. It waits, so call it outside a transaction."""
    try:
        bound = bind_server(server, address_policy(listens_on_loopback()))
    except UnreadableSecret as error:
        raise ToolError(str(error)) from None
    specs, left_out = {}, {}
    for tool in asyncio.run(discover_tools(bound)):
        try:
            check_parameters(tool.spec.parameters)
            specs[storable(tool.remote_name)] = tool.spec
        except ValueError as error:
            left_out[tool.spec.name] = storable(str(error))
    new = _register(specs, Tool.Kind.MCP, server)
    server.discovered_at = timezone.now()
    server.save(update_fields=["discovered_at"])
    return Discovery(len(specs), new, left_out)


@transaction.atomic
def _register(specs: Mapping[str, ToolSpec], kind: str, server: McpServer | None = None) -> int:
    """Make the rows of one source match its `specs`, and count the new ones."""
    cache.changed(Tool.cache_topic)  # First, since its row lock lets in one process at a time.
    rows = {tool.source_name: tool for tool in Tool.objects.filter(kind=kind, server=server)}
    taken = {*BUILT_IN_NAMES, *Tool.objects.values_list("name", flat=True)}
    new = [source_name for source_name in specs if source_name not in rows]
    for source_name in new:
        spec = specs[source_name]
        name = next(n for n in _names(spec.name, str(server or kind)) if n not in taken)
        taken.add(name)
        rows[source_name] = Tool(
            name=name,
            kind=kind,
            server=server,
            source_name=source_name,
            enabled=not (server and server.url),  # A remote server's tools wait to be chosen.
            read_only=spec.read_only,
            retry_safe=spec.retry_safe,
        )
    for source_name, tool in rows.items():
        tool.withdrawn = source_name not in specs
        if defined := specs.get(source_name):
            tool.description, tool.parameters = storable(defined.description), defined.parameters
        tool.save(update_fields=["withdrawn", "description", "parameters"] if tool.pk else None)
    return len(new)


def _names(wanted: str, source: str) -> Iterator[str]:
    if wanted:
        yield wanted[:NAME_LENGTH]
    for number in count(1):
        suffix = f"_{number}" if number > 1 else ""
        yield f"{source}_{wanted}"[: NAME_LENGTH - len(suffix)] + suffix
