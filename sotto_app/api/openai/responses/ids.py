"""Ids of responses and their items. Each holds its run's id, so no table maps them."""

import re
from uuid import UUID

_RESPONSE = re.compile(r"resp_([0-9a-f]{32})")
_OUTPUT_ITEM = re.compile(r"(?:rs|msg|fc|mcp)_([0-9a-f]{32})_\d{1,9}")


def response_id(run_id: UUID) -> str:
    return f"resp_{run_id.hex}"


def item_id(prefix: str, run_id: UUID, number: int | str) -> str:
    return f"{prefix}_{run_id.hex}_{number}"


def run_of_response(id: str) -> UUID | None:
    return UUID(found[1]) if (found := _RESPONSE.fullmatch(id)) else None


def run_of_item(id: object) -> UUID | None:
    return UUID(found[1]) if (found := _OUTPUT_ITEM.fullmatch(str(id))) else None
