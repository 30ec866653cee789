"""A tool that is an HTTP endpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from sotto_app.core.equipment import ToolSpec
from sotto_app.core.messages import Json
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.outbound import fetch
from sotto_app.tools.redaction import request_secrets
from sotto_app.tools.tool import MAX_RESULT_BYTES, TIMEOUT_SECONDS, ToolError


@dataclass(frozen=True, slots=True)
class HttpTool:
    """The arguments are POSTed to `url` as JSON, and the reply's body is the result."""

    spec: ToolSpec
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    policy: AddressPolicy = field(default_factory=AddressPolicy)
    timeout: float = TIMEOUT_SECONDS
    max_bytes: int = MAX_RESULT_BYTES

    @property
    def secrets(self) -> set[str]:
        return request_secrets(self.url, self.headers)

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        configured = {name.title(): value.strip() for name, value in self.headers.items()}
        own = {"Content-Type": "application/json", "Idempotency-Key": idempotency_key}
        reply = await fetch(
            "POST",
            self.url,
            policy=self.policy,
            headers=configured | own,
            body=json.dumps(arguments).encode(),
            max_characters=self.max_bytes,
        )
        if not reply.ok:
            raise ToolError(f"The tool answered HTTP {reply.status}: {reply.text}")
        return reply.text
