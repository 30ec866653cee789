"""Template filters that keep untrusted text inert."""

import re
from functools import cache
from typing import TYPE_CHECKING

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from sotto_app.models.fields import storable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline

register = template.Library()
register.filter("storable", storable)

LONGEST_MARKDOWN = 100_000
_OPERATOR = re.compile(r"(?<=[0-9A-Za-z)])\*(?=[0-9A-Za-z(])|(?<=[0-9A-Za-z)])\*\*(?=[0-9])")


@register.filter
def markdown(text: str) -> SafeString:
    """Raw HTML shows as text, and an image as a link, so that opening a page fetches nothing."""
    import nh3

    text = storable(text)
    if len(text) > LONGEST_MARKDOWN:
        return format_html("<pre>{}</pre>", text)
    html = _renderer().render(text)
    schemes = {"http", "https", "mailto"}
    return mark_safe(nh3.clean(html, url_schemes=schemes, link_rel="noopener noreferrer nofollow"))


@cache
def _renderer() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    renderer = MarkdownIt("commonmark", {"html": False, "breaks": True})
    renderer.inline.ruler.before("emphasis", "arithmetic", _arithmetic)
    return renderer.enable(["table", "strikethrough"]).disable("image")


def _arithmetic(state: "StateInline", silent: bool) -> bool:
    """Markdown would take the stars of 17*20+17*3 for emphasis, and show 1720+173."""
    operator = _OPERATOR.match(state.src, state.pos, state.posMax)
    if operator:
        state.pending += "" if silent else operator[0]
        state.pos = operator.end()
    return bool(operator)
