"""The loop's shell in a web process or a worker."""

from collections.abc import Sequence

from sotto_app.core.equipment import ToolResult
from sotto_app.core.outgoing.request import UpstreamRequest
from sotto_app.core.plan import Target
from sotto_app.core.steps import Step
from sotto_app.core.turns import Call
from sotto_app.runtime.concurrency import side_by_side
from sotto_app.runtime.loop import Events, Failure, Payloads
from sotto_app.services.gateway import upstreams
from sotto_app.services.gateway.admission import check_budget
from sotto_app.services.gateway.routing import Catalog, catalog
from sotto_app.services.runs.storage.journal import Journal
from sotto_app.services.tools.calling import call_tool


class ServerShell:
    _catalog: Catalog

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_budget_stale = journal.background

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[Failure]
    ) -> Target | None:
        if self._is_budget_stale:
            await check_budget(self._journal.run.key_id)
            self._is_budget_stale = False
        self._catalog = await catalog.get()
        return await upstreams.next_target(self._catalog, targets, failures)

    def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        return upstreams.send(self._catalog, target, request.path, request.body)

    async def call_tool(self, call: Call, idempotency_key: str) -> ToolResult:
        self._is_budget_stale = True
        return await call_tool(self._journal.run, call, idempotency_key)

    async def save(self, steps: Sequence[Step]) -> None:
        await self._journal.save(steps)

    def together(self, jobs: Sequence[Events]) -> Events:
        return side_by_side(jobs)
