"""Registering the tools that each kind lists, and checking their health.

A tool that is defined elsewhere gets a row too, so that it can be flagged and attached. The row
outlives the definition, so that a tool which comes back still needs its approval.
"""

import asyncio
from collections.abc import Awaitable, Collection, Iterable, Mapping
from dataclasses import dataclass

from django.db import transaction

from sotto_app.core.codec import make_storable
from sotto_app.core.plan import (
    ToolSpec,
)
from sotto_app.models import DeletedTool, McpServer, Skill, Tool
from sotto_app.models.fields import UnreadableSecret
from sotto_app.models.tools import BUILT_IN_NAMES, MAX_NAME_LENGTH
from sotto_app.services.platform.cache import invalidate
from sotto_app.services.tools.kinds import (
    MCP_KIND,
    list_server_tools,
)
from sotto_app.services.tools.registry import TOOL_KINDS, build_address_policy, is_local_only
from sotto_app.tools.tool import ToolError, ToolListing

CHECK_TIMEOUT_SECONDS = 15


@dataclass(frozen=True, slots=True)
class Discovery:
    """How many tools an MCP server listed, how many were new, and which were skipped."""

    listed: int
    new: int
    skipped: Mapping[str, str]  # The reason, by a tool's name.


def register_declared(kind_names: Iterable[str] = TOOL_KINDS) -> None:
    """Register the tools that the named kinds list, or that every kind lists.

    Sotto calls this at each start. It raises ImproperlyConfigured for a wrong setting.
    """
    policy = build_address_policy(is_local_only())
    for name in kind_names:
        for listing in TOOL_KINDS[name].list_tools(policy):
            _save_listing(name, listing)
    invalidate(Skill.cache_topic)  # The starter skill `memory` fires only while memory is on.


def register_server_tools(server: McpServer) -> Discovery:
    """Ask an MCP server for its tools and register them, or raise ToolError.

    This waits for the network, so call it outside of a transaction.
    """
    listing = list_server_tools(server, build_address_policy(is_local_only()))
    return Discovery(len(listing.specs), _save_listing(MCP_KIND, listing), listing.skipped)


@transaction.atomic
def _save_listing(kind_name: str, listing: ToolListing) -> int:
    """Add, update and withdraw one source's rows to match its listing. Return how many are new."""
    invalidate(Tool.cache_topic)  # First, since its row lock lets in one process at a time.
    server = None
    if listing.server_name:
        server = McpServer.objects.get(name=listing.server_name)
    rows = {tool.source_name: tool for tool in Tool.objects.filter(kind=kind_name, server=server)}
    for source_name, tool in rows.items():
        spec = listing.specs.get(source_name)
        tool.withdrawn = spec is None
        if spec:
            tool.description = make_storable(spec.description)
            tool.parameters = spec.parameters
        tool.save(update_fields=["withdrawn", "description", "parameters"])

    deleted = DeletedTool.objects.filter(kind=kind_name, server_name=listing.server_name)
    earlier = dict(deleted.values_list("source_name", "flags"))
    taken = {*BUILT_IN_NAMES, *Tool.objects.values_list("name", flat=True)}
    new_specs = {name: spec for name, spec in listing.specs.items() if name not in rows}
    for source_name, spec in new_specs.items():
        name = _choose_free_name(spec.name, listing.server_name or kind_name, taken)
        taken.add(name)
        Tool.objects.create(
            name=name,
            kind=kind_name,
            server=server,
            source_name=source_name,
            description=make_storable(spec.description),
            parameters=spec.parameters,
            **_choose_flags(spec, listing.enabled, earlier.get(source_name, {})),
        )
    deleted.filter(source_name__in=new_specs).delete()
    return len(new_specs)


def _choose_flags(spec: ToolSpec, enabled: bool, earlier: Mapping[str, bool]) -> dict[str, bool]:
    """Return a new row's flags: the stricter of its source's, and its own before a deletion."""
    return {
        "enabled": enabled and earlier.get("enabled", True),
        "read_only": spec.read_only and earlier.get("read_only", True),
        "retry_safe": spec.retry_safe and earlier.get("retry_safe", True),
        "needs_approval": spec.needs_approval or earlier.get("needs_approval", False),
    }


def _choose_free_name(wanted: str, prefix: str, taken: Collection[str]) -> str:
    """Return the first name not taken of `wanted`, `prefix_wanted`, `prefix_wanted_2` and so on."""
    if wanted and wanted[:MAX_NAME_LENGTH] not in taken:
        return wanted[:MAX_NAME_LENGTH]
    prefixed = f"{prefix}_{wanted}"
    name, number = prefixed[:MAX_NAME_LENGTH], 1
    while name in taken:
        number += 1
        suffix = f"_{number}"
        name = prefixed[: MAX_NAME_LENGTH - len(suffix)] + suffix
    return name


@dataclass(frozen=True, slots=True)
class ToolCheck:
    subject: str
    ok: bool
    detail: str


def check_tools(kind_names: Iterable[str] = TOOL_KINDS) -> list[ToolCheck]:
    """Run the health checks of the named tool kinds, or of every kind, all at the same time."""
    policy = build_address_policy(is_local_only())
    checks: dict[str, Awaitable[str]] = {}
    for name in kind_names:
        checks |= TOOL_KINDS[name].build_health_checks(policy)

    async def run_all() -> list[ToolCheck]:
        return await asyncio.gather(*(_run_check(*entry) for entry in checks.items()))

    return asyncio.run(run_all())


async def _run_check(subject: str, check: Awaitable[str]) -> ToolCheck:
    try:
        return ToolCheck(subject, True, await asyncio.wait_for(check, CHECK_TIMEOUT_SECONDS))
    except TimeoutError:
        return ToolCheck(subject, False, f"It did not answer in {CHECK_TIMEOUT_SECONDS} seconds.")
    except (ToolError, UnreadableSecret) as error:
        return ToolCheck(subject, False, str(error))
