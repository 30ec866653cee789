"""The HTTP API of a Stigmem node."""

import json
from dataclasses import dataclass, field
from urllib.parse import urlencode

from sotto_app.core.messages import Json
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.outbound import fetch, host_of
from sotto_app.tools.redaction import request_secrets
from sotto_app.tools.tool import ToolError

DEFAULT_SOURCE = "agent:sotto"
# The most that a node lists at once. It sorts by time but pages by id, so its cursors lose and
# repeat rows, and are never sent back.
WINDOW = 500
MAX_REPLY_CHARACTERS = 32 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Listing:
    """The newest rows that match. Unless `whole`, the node holds older ones too."""

    rows: list[Json]
    whole: bool


@dataclass(frozen=True, slots=True)
class StigmemNode:
    url: str = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    source: str = DEFAULT_SOURCE
    policy: AddressPolicy | None = None  # None: the operator chose this host, so it may be private

    @property
    def secrets(self) -> set[str]:
        return request_secrets(self.url, self._credentials)

    @property
    def _credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}

    async def facts(self, limit: int = WINDOW, /, **filters: str | None) -> Listing:
        """Facts with their whole history: hiding any at the node would revive an older value."""
        everything = {"include_contradicted": "true", "include_expired": "true", "limit": limit}
        query = urlencode({name: value for name, value in filters.items() if value} | everything)
        page = await self.request("GET", f"/v1/facts?{query}")
        return Listing(page["facts"], whole=not page["cursor"])

    async def conflicts(self, status: str) -> Listing:
        page = await self.request("GET", f"/v1/conflicts?status={status}&limit={WINDOW}")
        rows = [row for row in page["conflicts"] if row["fact_a"] and row["fact_b"]]
        return Listing(rows, whole=not page["has_more"])

    async def request(self, method: str, path: str, body: Json | None = None) -> Json:
        url = self.url.strip().rstrip("/")
        given = body and {name: value for name, value in body.items() if value is not None}
        reply = await fetch(
            method,
            url + path,
            policy=self.policy or AddressPolicy.allowing([host_of(url)]),
            headers={"Content-Type": "application/json", **self._credentials},
            body=json.dumps(given).encode() if given else None,
            max_characters=MAX_REPLY_CHARACTERS,
        )
        if reply.status == 401:
            raise ToolError("The Stigmem node answered HTTP 401: its API key is missing or wrong.")
        if not reply.ok:
            raise ToolError(f"The Stigmem node answered HTTP {reply.status}: {reply.text}")
        if reply.cut_off:
            raise ToolError("The Stigmem node's reply is too large. Narrow the filters.")
        try:
            return json.loads(reply.text)
        except ValueError:
            raise ToolError("The reply is not JSON. Check the Stigmem node's URL.") from None
