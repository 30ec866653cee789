"""Template filters that keep untrusted text inert."""

from functools import cache
from typing import TYPE_CHECKING

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from sotto_app.models.fields import storable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

register = template.Library()
register.filter("storable", storable)

LONGEST_MARKDOWN = 100_000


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
    return renderer.enable(["table", "strikethrough"]).disable("image")
