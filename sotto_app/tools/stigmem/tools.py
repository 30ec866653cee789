"""The five memory tools, bound to a node."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sotto_app.core.equipment import ToolSpec
from sotto_app.core.messages import Json
from sotto_app.tools.stigmem import reading, specs, writing
from sotto_app.tools.stigmem.node import StigmemNode
from sotto_app.tools.tool import MAX_RESULT_BYTES, TIMEOUT_SECONDS


@dataclass(frozen=True, slots=True)
class StigmemTool:
    spec: ToolSpec
    operation: Callable[[StigmemNode, Json], Awaitable[Json]]
    node: StigmemNode
    timeout: float = TIMEOUT_SECONDS
    max_bytes: int = MAX_RESULT_BYTES

    @property
    def secrets(self) -> set[str]:
        return self.node.secrets

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        return json.dumps(await self.operation(self.node, arguments), ensure_ascii=False)


def stigmem_tools(node: StigmemNode) -> list[StigmemTool]:
    return [
        StigmemTool(specs.ASSERT_FACT, writing.assert_fact, node),
        StigmemTool(specs.QUERY_FACTS, reading.query_facts, node),
        StigmemTool(specs.RESOLVE_CONTRADICTION, writing.resolve_contradiction, node),
        StigmemTool(specs.SUBSCRIBE_SCOPE, reading.subscribe_scope, node),
        StigmemTool(specs.LINT_SCOPE, reading.lint_scope, node),
    ]
