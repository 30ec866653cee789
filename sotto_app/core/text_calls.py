"""Read tool calls that a model wrote as text, because its server has no parser for them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sotto_app.core.messages import Json, parse_json
from sotto_app.core.tags import find_partial_marker
from sotto_app.core.turns import Call

MARKERS = (
    *("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>"),
    *("<|channel|>commentary to=", "to=functions."),
    *("<｜DSML｜", "<｜｜DSML｜｜", "<minimax:tool_call>", "<|tool_call>"),
    *("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
)
_MARKER = re.compile("|".join(map(re.escape, MARKERS)))
_DSML = r"(?:｜{1,2}DSML｜{1,2} ?)"  # DeepSeek puts this in front of each tag's name.
_CALL_END = re.compile(rf"\s*</(?:function|tool_call|{_DSML}?invoke)>")
# What may stand between calls, and is no part of one.
_FILLER = re.compile(
    r"(?:\s|;|</?tool_call>|</function>|\[TOOL_CALLS\]|<\|start\|>assistant"
    r"|<\|(?:python_tag|tool_call|call|eom_id|eot_id)\|>|<tool_call\|>"
    r"|<\|tool_call(?:s_section)?_(?:begin|end)\|>|</?minimax:tool_call>"
    rf"|</{_DSML}?invoke>|</?{_DSML}(?:tool_|function_)?calls>)*"
)
# The ways to name a tool in front of its arguments.
_NAME = re.compile(
    r"<function=([\w.-]+)>\s*"
    r"|(?:<\|channel\|>commentary )?to=(?:functions\.)?([\w.-]+).{0,80}?<\|message\|>"
    rf'|<{_DSML}?invoke name="([\w.-]+)">\s*'
    r"|(?:functions\.)?([\w.-]+):\d+\s*<\|tool_call_argument_begin\|>\s*"
    r"|([\w.-]+)\s*(?:\[ARGS\]|(?=<arg_key>|</tool_call>|\{))"
)
_ARGUMENT = re.compile(
    r"\s*(?:<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
    r"|<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    rf'|<{_DSML}?parameter name="([^"]+)"[^>]*>(.*?)</{_DSML}?parameter>)',
    re.DOTALL,
)
# Gemma writes JSON with bare keys, and with a token of its own around strings.
_GEMMA_CALL = re.compile(r"<\|tool_call>call:([\w.-]+)(\{.*?\})\s*<tool_call\|>", re.DOTALL)
_GEMMA_TEXT = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|"(?:[^"\\]|\\.)*+"|(?<=[{,])\s*+([\w.-]++)(?=\s*:)', re.DOTALL
)


class TextCallReader:
    """Passes an answer on, and holds it back from where a tool call seems to begin.

    What it holds counts as calls only if it is nothing else, and names only tools on offer. So an
    answer that quotes or explains a call stays text.
    """

    def __init__(self, tools: Sequence[Json], allows_bare_json: bool) -> None:
        self._tools = tools
        self._allows_bare_json = allows_bare_json
        self._undecided = ""  # an ending that may yet become a marker
        self._held: list[str] = []
        self._backticks = 0  # An odd number so far means that the text is inside code.

    def feed(self, text: str) -> str:
        if self._held:
            self._held.append(text)
            return ""
        text, self._undecided = self._undecided + text, ""
        if self._allows_bare_json and text.lstrip().startswith("{"):
            self._held = [text]
            return ""
        end = find_partial_marker(text, MARKERS)
        backticks, counted = self._backticks, 0
        for marker in _MARKER.finditer(text):
            backticks, counted = (
                backticks + text.count("`", counted, marker.start()),
                marker.start(),
            )
            if backticks % 2 == 0:
                before = text[: marker.start()].rstrip()
                self._held = [text[len(before) :]]
                return before
        self._allows_bare_json = self._allows_bare_json and not text.strip()
        self._backticks += text.count("`", 0, end)
        self._undecided = text[end:]
        return text[:end]

    def close(self, id_prefix: str) -> tuple[str, list[Call]]:
        """Return the text that was held back, or the calls that it turned out to be."""
        text = "".join(self._held) + self._undecided
        try:
            found = list(self._parse_calls(text)) if self._held else []
        except (ValueError, RecursionError):
            return text, []
        calls = [
            Call(f"{id_prefix}{number}", name, json.dumps(arguments, ensure_ascii=False))
            for number, (name, arguments) in enumerate(found)
        ]
        return ("", calls) if calls else (text, [])

    def _parse_calls(self, text: str) -> Iterator[tuple[str, Json]]:
        """Yield each call's name and arguments, or raise ValueError at anything else."""
        position = _skip_filler(text, 0)
        while position < len(text):
            if gemma := _GEMMA_CALL.match(text, position):
                arguments, position = _GEMMA_TEXT.sub(_quote_gemma_text, gemma[2]), gemma.end()
                yield self._check_call({"name": gemma[1], "arguments": arguments})
            elif named := _NAME.match(text, position):
                name = next(filter(None, named.groups()))
                arguments, position = self._parse_arguments(name, text, named.end())
                yield self._check_call({"name": name, "arguments": arguments})
            else:
                value, position = json.JSONDecoder().raw_decode(text, position)
                yield from map(self._check_call, value if isinstance(value, list) else [value])
            position = _skip_filler(text, position)

    def _parse_arguments(self, name: str, text: str, position: int) -> tuple[Any, int]:
        """Return the arguments at a position, given as JSON or as tags, and where they end."""
        if text.startswith("{", position):
            return json.JSONDecoder().raw_decode(text, position)
        properties = (self._find_function(name).get("parameters") or {}).get("properties")
        arguments: Json = {}
        while argument := _ARGUMENT.match(text, position):
            key, value = (group for group in argument.groups() if group is not None)
            schema = properties.get(key) if isinstance(properties, dict) else None
            is_text = isinstance(schema, dict) and "string" in str(schema.get("type"))
            parsed = None if is_text else parse_json(value)
            arguments[key], position = value if parsed is None else parsed, argument.end()
        if not _CALL_END.match(text, position):
            raise ValueError("the call is cut off")
        return arguments, position

    def _check_call(self, call: object) -> tuple[str, Json]:
        if not isinstance(call, dict) or call.keys() - {"name", "arguments", "parameters", "id"}:
            raise ValueError("it is not a call")
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        return self._find_function(call.get("name"))["name"], arguments

    def _find_function(self, name: object) -> Json:
        for tool in self._tools:
            function: Json = tool.get("function") or {}
            if function and function.get("name") == name:
                return function
        raise ValueError("no such tool is on offer")


def _quote_gemma_text(found: re.Match[str]) -> str:
    if found.lastindex is None:  # It is a JSON string already.
        return found[0]
    return json.dumps(found[found.lastindex])


def _skip_filler(text: str, position: int) -> int:
    filler = _FILLER.match(text, position)
    if filler:
        return filler.end()
    return position
