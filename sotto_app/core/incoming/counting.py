"""Sharing out a call's tokens between its thinking and its answer."""

from collections.abc import Sequence

from sotto_app.core.messages import Json, Message, text_of
from sotto_app.core.usage import Usage

CHARACTERS_A_TOKEN = 4


def estimated_usage(messages: Sequence[Message], written: int) -> Usage:
    """For an upstream that gave no counts. `written` is in characters."""
    sent = sum(len(text_of(message)) for message in messages)
    return Usage(-(-sent // CHARACTERS_A_TOKEN), -(-written // CHARACTERS_A_TOKEN))


def with_reasoning(usage: Usage, thought: int, said: int) -> Usage:
    """Where the upstream did not count the thinking apart, its share goes by characters."""
    if usage.reasoning or not thought:
        return usage
    share = round(usage.completion * thought / (thought + said))
    return Usage(usage.prompt, usage.completion, share, usage.cached)


def logprobs_of(answer: str, logprobs: list[Json]) -> Json:
    """The last tokens, which spell the answer. Those before them are the thinking's."""
    start, length = len(logprobs), 0
    while start and length < len(answer):
        start -= 1
        length += len(str(logprobs[start].get("token", "")))
    return {"content": logprobs[start:]}
