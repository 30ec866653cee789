"""Template filters that keep untrusted text inert."""

import re
from functools import cache
from typing import TYPE_CHECKING

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from sotto_app.core.codec import make_storable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_inline import StateInline

register = template.Library()
register.filter("storable", make_storable)

MAX_MARKDOWN_CHARACTERS = 100_000
_MAX_LINES_BEFORE_CODE = 20
_LINK_SCHEMES = ("http", "https", "mailto")
# What Markdown would take for emphasis, within a line.
_LITERAL = re.compile(
    r"""(?<=[0-9A-Za-z)\]}])\*(?=[0-9A-Za-z(\\])  # 17*20
    | (?<=[0-9A-Za-z)\]])\*\*(?=[-(]?[0-9]) | (?<=[0-9A-Za-z)\]])\*\*(?=[A-Za-z])  # x**2, x**n
    | (?<=[/\\^_])\*+ | \*+(?=[/\\]) | (?<![^\s"'(])\*(?=\.\w)  # src/**/*.py, z^*
    | (?<=\s\.)\* | (?<=['"(]\.)\*  # .*
    | \*\*?(?=(?:kw)?args\b)
    | _+
    | \$[^\s$\d][^$\n]{0,200}(?<!\s)\$ | \\\([^\n]{0,200}?\\\)  # formulas
    """,
    re.VERBOSE,
)
_LIST_OR_FENCE = re.compile(r" *([-*+] |\d+[.)] |```|~~~|>|\|)")
_CODE_LINE = re.compile(
    r"""\s+\S | [\[{]\s*(["{\[]|$) | .*(\{|\);)$ | \$\$ | \\\[ | \\begin | \#! | @@\s | \+\+\+\s
    | import\s[\w.]+(\sas\s\w+)?$ | from\s\S+\simport\s | (def|class)\s\w+.*:$
    | [\w.\[\]]+\s[-+*/]?=\s[^\s].*[(\["'] | [A-Za-z_][\w.]*\(.*\)$
    """,
    re.VERBOSE,
)


@register.filter
def markdown(text: str) -> SafeString:
    """Render Markdown, with HTML as text and images as links, so that a page fetches nothing."""
    import nh3

    text = make_storable(text)
    if len(text) > MAX_MARKDOWN_CHARACTERS:
        return format_html("<pre>{}</pre>", text)
    html = _build_renderer().render(text)
    rel = "noopener noreferrer nofollow"
    return mark_safe(nh3.clean(html, url_schemes=set(_LINK_SCHEMES), link_rel=rel))


@cache
def _build_renderer() -> "MarkdownIt":
    """Return a renderer without the rules that change code, paths, JSON or formulas."""
    from markdown_it import MarkdownIt

    renderer = MarkdownIt("commonmark", {"html": False, "breaks": True})
    renderer.block.ruler.before("table", "unfenced_code", _read_unfenced_code)
    renderer.inline.ruler.before("escape", "literal", _read_literal)
    # Otherwise `handlers[name](event)` would be a link.
    renderer.validateLink = lambda url: url.partition(":")[0] in _LINK_SCHEMES  # type: ignore[method-assign]
    renderer.enable(["table", "strikethrough"])
    return renderer.disable(["image", "escape", "entity", "reference", "lheading"])


def _read_literal(state: "StateInline", silent: bool) -> bool:
    literal = _LITERAL.match(state.src, state.pos, state.posMax)
    if literal is None:
        return False
    if not silent:
        state.pending += literal[0]
    state.pos = literal.end()
    return True


def _read_unfenced_code(state: "StateBlock", start: int, limit: int, silent: bool) -> bool:
    """Keep a paragraph as it is if any line of it is indented or reads as code."""
    if state.level:
        return False
    end, is_code = start, False
    for number in range(start, limit):
        line = state.src[state.bMarks[number] : state.eMarks[number]].rstrip()
        if not line:
            continue
        follows_gap = number > end
        if follows_gap and not (is_code and line[0].isspace()):
            break
        if line.lstrip().startswith("```") or (_LIST_OR_FENCE.match(line) and not is_code):
            break
        if not is_code and number - start > _MAX_LINES_BEFORE_CODE:
            break
        end, is_code = number + 1, is_code or bool(_CODE_LINE.match(line))
    if not is_code:
        return False
    state.line = end
    state.push("code_block", "code", 0).content = state.getLines(start, end, 0, False)
    return True
