"""The examples in the manual, so that tests run what people copy."""

import re
from textwrap import dedent

from tests.support.environment import ROOT


def example(page, containing):
    """The one block of code on a page that holds this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    (block,) = (each for each in blocks if containing in each)
    return dedent(block)
