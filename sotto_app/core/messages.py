"""Read, fingerprint and measure messages, which stay in OpenAI's chat format all through a run."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice, takewhile
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]

NATIVE = "sotto_native"  # where a message holds its original, as `dialect` and `body`
SIGNED_BLOCKS = "signed_blocks"  # where a message holds Claude's reply, with signed thinking
NEVER_KEPT = ("mcp_servers",)  # of an original, which is stored: these fields hold credentials
INSTRUCTION_ROLES = ("system", "developer")
REASONING_ITEMS = "reasoning_items"  # where a message holds a Responses API's sealed reasoning
# The calls of hosted tools stand in that list too, since the upstream wants both back in order.
HOSTED_CALLS = ("web_search_call", "code_interpreter_call", "image_generation_call")
WEB_SEARCH = "web_search"  # the start of the type of each version of that hosted tool
# An unclosed block matches to the end, or many such would take quadratic time.
_BOILERPLATE = re.compile(
    r"<(system-reminder|environment_context|user_instructions)>.*?(?:(?P<end></\1>)|\Z)", re.S
)
# The headings under which Claude Code, Codex and opencode list their skills.
_SKILL_HEADINGS = ("for use with the Skill tool:", "### Available skills", "<available_skills>")
_SKILL_LIST = re.compile(
    rf"(?:{_SKILL_HEADINGS[0]}|{_SKILL_HEADINGS[1]})\s*+(?:[^\n<#][^\n]*+\n?)*+"
    r"|<available_skills>.*?(?:</available_skills>|\Z)",
    re.S,
)
_encode_sorted = json.JSONEncoder(sort_keys=True).encode
_LISTED_NAME = re.compile(r"(?:^- |<name>\s*+)([\w-]++)(?=: |:?$|\s*+</name>)", re.M)


@dataclass(frozen=True, slots=True)
class Native:
    """The parts of a request, as its client sent them, that chat format may lose."""

    dialect: str
    body: Json
    headers: dict[str, str]


def list_hosted_calls(opaque: Json) -> list[Json]:
    """Return the items for the tools that the upstream ran itself, from a reply's opaque data."""
    items = opaque.get(REASONING_ITEMS, ())
    return [item for item in items if isinstance(item, dict) and item.get("type") in HOSTED_CALLS]


def strip_native(message: Message) -> Message:
    if NATIVE not in message:
        return message
    return {name: value for name, value in message.items() if name != NATIVE}


def extract_text(message: Message, separator: str = "\n") -> str:
    """Return the message's text, whether its content is a string or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return separator.join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def take_leading_instructions(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages))


def extract_last_user_text(messages: Sequence[Message]) -> str:
    return next((extract_text(m) for m in reversed(messages) if m.get("role") == "user"), "")


def split_boilerplate(text: str) -> tuple[str, str]:
    """Return the user's own words, and the blocks that a coding agent put around them.

    This is for display, so it moves only known blocks and loses no text. Matching uses
    `skills.words.extract_request`, which also drops unknown tags, pasted code and tool results.
    """
    if text.startswith("# AGENTS.md instructions"):
        return "", text
    blocks: list[str] = []

    def take(block: re.Match[str]) -> str:
        if not block["end"]:
            return block[0]
        blocks.append(block[0])
        return ""

    words = _BOILERPLATE.sub(take, text)
    if not blocks:
        return text, ""
    return words.strip(), "\n".join(blocks)


def extract_last_own_words(messages: Sequence[Message]) -> str:
    """Return the last text that the user wrote, without an agent's boilerplate."""
    for message in reversed(messages):
        if message.get("role") == "user":
            words, boilerplate = split_boilerplate(extract_text(message))
            if words or not boilerplate:
                return words
    return ""


def find_listed_skills(messages: Sequence[Message], tools: Sequence[Json]) -> set[str]:
    """Return the names of the skills that an agent has installed, and lists for its model."""
    texts = [str((tool.get("function") or {}).get("description") or "") for tool in tools]
    for message in messages:
        if message["role"] in INSTRUCTION_ROLES:
            texts.append(extract_text(message))
        elif message["role"] == "user":
            texts.append(split_boilerplate(extract_text(message))[1])
    names = set()
    for text in texts:
        if any(heading in text for heading in _SKILL_HEADINGS):  # much quicker than the pattern
            for found in _SKILL_LIST.finditer(text):
                names.update(_LISTED_NAME.findall(found[0]))
    return names


def append_text(message: Message, text: str) -> Message:
    """Return a copy of the message with `text` added at its end."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": text}]}
    return {**message, "content": f"{content}\n\n{text}" if content else text}


def measure_json(value: object) -> int:
    """Return about how many characters a value has as JSON, without writing it out."""
    if isinstance(value, str):
        return len(value) + 2
    if isinstance(value, dict):
        return sum(len(name) + 4 + measure_json(each) for name, each in value.items())
    if isinstance(value, list | tuple):
        return sum(map(measure_json, value)) + len(value)
    return 4


def merge_objects(first: Json, second: Json) -> Json:
    """Merge two JSON objects at every depth. Where they clash, the second wins."""
    merged = first | second
    for name in first.keys() & second.keys():
        if isinstance(first[name], dict) and isinstance(second[name], dict):
            merged[name] = merge_objects(first[name], second[name])
    return merged


def parse_json(text: str) -> Any:
    """Return the value that a model wrote as JSON, or None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def normalize_arguments(arguments: str) -> str:
    """Rewrite a tool call's arguments so that spacing and the order of keys do not matter."""
    value = parse_json(arguments)
    if value is None:
        return arguments
    return _encode_sorted(value)


class Fingerprint:
    """A running digest of a conversation that survives what clients do to the messages they echo.

    They turn a string into parts, drop fields or the text beside tool calls, trim whitespace and
    write arguments out again. `scope` keeps one key's or end user's histories from another's.

    `opening` is the digest of the leading instructions. A request that continues a run by its id
    passes that run's, so its history is recognised although its instructions have changed.
    """

    def __init__(self, scope: str, messages: Sequence[Message], opening: str | None = None) -> None:
        leading = take_leading_instructions(messages)
        self.opening = (
            opening or sha256(b"".join(map(_encode_for_digest, leading))).hexdigest()[:32]
        )
        self._hash = sha256(_encode(self.opening + scope))
        self.replies: dict[str, int] = {}  # each assistant message's digest, and its index
        for index, message in enumerate(messages[len(leading) :], len(leading)):
            self._hash.update(_encode_for_digest(message))
            if message["role"] == "assistant":
                self.replies[self._hash.hexdigest()[:32]] = index

    def after(self, reply: Message) -> str:
        """Return the digest that this reply will have when it comes back in a later request."""
        extended = self._hash.copy()
        extended.update(_encode_for_digest(reply))
        return extended.hexdigest()[:32]


def _encode_for_digest(message: Message) -> bytes:
    content = message.get("content")
    if calls := message.get("tool_calls"):
        functions = [(call.get("id"), call.get("function") or {}) for call in calls]
        text = json.dumps(
            [
                (id, function.get("name"), normalize_arguments(function.get("arguments") or "{}"))
                for id, function in functions
            ]
        )
    elif isinstance(content, list):
        media = [part.get(part.get("type")) for part in content if part.get("type") != "text"]
        text = extract_text(message).strip()
        if media:
            text += _encode_sorted(media)
    else:
        text = (content or "").strip()
    return _encode(f"{message['role']} {message.get('tool_call_id') or ''} {len(text)} {text}")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


MESSAGE_TOKENS = 4  # a chat template's marks around one message
ATTACHMENT_TOKENS = 1500  # an image or a file
SAMPLES, SAMPLE_LENGTH = 100, 1000

# Tokenizers give about one token to a common word, a short number, a run of punctuation
# or a character of a script that is written without spaces.
_TOKEN = re.compile(r"[A-Za-zÀ-ӿ]{1,10}|\d{1,3}|[!-/:-@\[-`{-~]{1,3}|\S")


def estimate_tokens(text: str) -> int:
    """Estimate the tokens in a text, since the model's own tokenizer is out of reach."""
    return sum(1 for _ in _TOKEN.finditer(text))


def take_tokens(text: str, count: int) -> str:
    """Return the longest start of `text` that is estimated at `count` tokens or fewer."""
    beyond = next(islice(_TOKEN.finditer(text), count, None), None)
    if beyond is None:
        return text
    return text[: beyond.start()].rstrip()


def estimate_prompt_tokens(messages: Sequence[Message], tools: Sequence[Json]) -> int:
    """Estimate a whole prompt. A long one is estimated from evenly spaced samples."""
    texts = [json.dumps(tool, ensure_ascii=False) for tool in tools]
    fixed = MESSAGE_TOKENS * len(messages)
    for message in messages:
        texts.append(extract_text(message))
        if calls := message.get("tool_calls"):
            texts += [message.get("reasoning_content") or "", json.dumps(calls, ensure_ascii=False)]
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if "content" in part or "input" in part:  # a tool's result or call, in Claude's API
                texts += [extract_text(part), json.dumps(part.get("input"), ensure_ascii=False)]
            elif part.get("type") not in ("text", "thinking"):
                fixed += ATTACHMENT_TOKENS
    text = "\n".join(texts)
    if len(text) <= SAMPLES * SAMPLE_LENGTH:
        return fixed + estimate_tokens(text)
    starts = range(0, len(text), len(text) // SAMPLES)
    sample = "".join(text[start : start + SAMPLE_LENGTH] for start in starts)
    return fixed + estimate_tokens(sample) * len(text) // len(sample)
