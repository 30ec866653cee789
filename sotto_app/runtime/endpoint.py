"""An upstream's address, key and limits.

This is apart from upstream.py so that routing does not load the openai SDK, which is slow.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    base_url: str
    api_key: str = field(default="", repr=False)
    timeout: float = 600  # for a whole reply, or from one event of a stream to the next
    retries: int = 2
