import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.skills.words import extract_request, is_foreign

ASKED = "move the billing page to its own route"
RULES = "Review each pull request for bugs before you merge it. " * 5
TRACE = (
    'Traceback (most recent call last):\n  File "a.py", line 3, in <module>\n    f(x)\nKeyError: 7'
)
DIFF = "diff --git a/a.py b/a.py\n@@ -1,2 +1,2 @@\n-x = review(1)\n+x = review(2)"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "message",
    [
        f"<system-reminder>\n{RULES}\n</system-reminder>\n{ASKED}",
        f"{ASKED} <system-reminder>{RULES}</system-reminder>",
        f"<task>\n{ASKED}\n</task>\n<environment_details>\n{RULES}\n</environment_details>\nDebug.",
        f"# AGENTS.md instructions for /app\n\n<INSTRUCTIONS>\n{RULES}\n</INSTRUCTIONS>\n{ASKED}",
        f'<file path="a.xml">\n<task>{RULES}</task>\n</file>\n\n{ASKED}',
        f"<instructions>{ASKED}</instructions><document>{RULES}</document>",
        f"[write_file for 'a.py'] Result:\nDenied.\n<feedback>\n{ASKED}\n</feedback>",
        f"You are a coding agent. Review your work.\n\nTask: {ASKED}\n\nReport any errors.",
        f"{ASKED}\n\n{RULES}",
        f"```python\n# Review this for bugs\n\nx = 1\n```\n{ASKED}",
        f"{ASKED}\n{DIFF}",
        f"{TRACE}\n{ASKED}",
        f"{DIFF}\n\n{ASKED}\n\n{TRACE}",
    ],
)
def test_only_the_persons_words_are_kept(message, line_end):
    assert extract_request(message.replace("\n", line_end)) == ASKED


@pytest.mark.parametrize(
    "message",
    [
        f"<environment_context>\n{RULES}\n</environment_context>",
        f"[read_file for 'notes.md'] Result:\n{RULES}",
    ],
)
def test_a_message_that_an_agent_wrote_asks_nothing(message):
    assert extract_request(message) == ""


@pytest.mark.parametrize(
    "message",
    [
        TRACE,
        "Why is <b>this</b> bold in a List<String>?",
        "Do these:\n- review the pull request\n- update the notes\n- tell the team",
        f"I run a small bicycle shop.\n\n{RULES.strip()}",
        "请看下面的内容。\n然后写一份会议纪要。\n谢谢。",
    ],
)
def test_a_message_with_nothing_around_the_request_stays_whole(message):
    assert extract_request(message) == message


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from(["<a>", "</a>", "<task>", "</task>", "```", "\n", "x"]) | st.text())
)
def test_nothing_inside_a_reminder_changes_the_request(pieces):
    message = f"<system-reminder>{''.join(pieces)}</system-reminder>\n{ASKED}"
    assert extract_request(message) == ASKED


@pytest.mark.parametrize(
    "text",
    [
        *("Prüfe diesen Code", "Revisa este pull request por favor", "Pourquoi ce test échoue ?"),
        *("Scrivi una query SQL per questo report", "Почему падает тест?", "このPRをレビューして"),
        *("이 코드를 검토해 주세요", "راجع هذا الكود", "Kun je dit voor mij nakijken?"),
    ],
)
def test_another_language_is_recognised(text):
    assert is_foreign(text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "ok", "git rebase -i", "Book a café in São Paulo for José and his team"),
        *("Translate je ne sais pas", 'Explain "el que no arriesga no gana"', "Deploy 🚀🚀"),
        *("Flights from Los Angeles to Las Vegas", "What does 你好世界 mean?", "ls -la && du -sh"),
    ],
)
def test_english_with_names_or_quotations_is_not_another_language(text):
    assert not is_foreign(text)
