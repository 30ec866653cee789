"""The client dialects that are served, by the name that their runs store as `origin`."""

from sotto_app.core.dialects import LateDialect
from sotto_app.core.dialects.client.base import ClientDialect
from sotto_app.core.dialects.client.chat import ChatDialect
from sotto_app.core.dialects.client.compaction import CompactionDialect
from sotto_app.core.dialects.client.responses import ResponsesDialect

CLIENT_DIALECTS: dict[str, ClientDialect] = {
    "chat": ChatDialect(),
    "compaction": CompactionDialect(),
    "messages": LateDialect(f"{__package__}.messages:MessagesDialect", path="v1/messages"),
    "responses": ResponsesDialect(),
}
