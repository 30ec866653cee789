"""The registry of the APIs that Sotto speaks to upstreams. A profile's `api` names one."""

from sotto_app.core.dialects import LateDialect
from sotto_app.core.dialects.upstream.base import UpstreamDialect
from sotto_app.core.dialects.upstream.chat import ChatDialect
from sotto_app.core.dialects.upstream.embeddings import EmbeddingsDialect
from sotto_app.core.dialects.upstream.responses import (
    ResponsesDialect,
    ResponsesWithHostedToolsDialect,
    ResponsesWithToolsDialect,
)

UPSTREAM_DIALECTS: dict[str, UpstreamDialect] = {
    "chat": ChatDialect(),
    "embeddings": EmbeddingsDialect(),
    "messages": LateDialect(f"{__package__}.messages:MessagesDialect"),
    "responses": ResponsesDialect(),
    "responses_with_hosted_tools": ResponsesWithHostedToolsDialect(),
    "responses_with_tools": ResponsesWithToolsDialect(),
}
