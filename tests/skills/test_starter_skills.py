from pathlib import Path

import pytest

from sotto_app.core.messages import estimate_tokens
from sotto_app.skills.bundle import read_path
from sotto_app.skills.matching import Matcher
from sotto_app.skills.skill import check_skill

STARTERS = read_path(Path(__file__).parents[2] / "skills_seed")
MATCHER = Matcher(STARTERS.skills)


def fired(text):
    return [match.skill.name for match in MATCHER.rank(text) if match.fired]


def test_starter_skills_keep_every_rule_and_stay_short():
    assert len(STARTERS.skills) >= 6 and not STARTERS.problems
    assert not [finding for skill in STARTERS.skills for finding in check_skill(skill)]
    assert max(estimate_tokens(skill.body) for skill in STARTERS.skills) < 600


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("review this code", "code-review"),
        ("review this PR", "code-review"),
        ("review this diff", "code-review"),
        ("Please review my code:\n\ndef add(a, b):\n    return a - b", "code-review"),
        ("Could you review my pull request?", "code-review"),
        ("Debug this stack trace for me", "debugging"),
        ("My app crashes on startup", "debugging"),
        ("Speed up this SQL query", "sql-queries"),
        ("We need a postmortem for the outage", "incident-postmortem"),
        ("List the action items from this meeting", "meeting-notes"),
        ("Reply to this customer complaint", "support-reply"),
    ],
)
def test_a_starter_skill_fires_by_words_alone(text, name):
    assert fired(text) == [name]


@pytest.mark.parametrize(
    "text",
    [
        *("Hello", "What is the capital of France?", "Write a poem about rain"),
        *("Write a film review", "Please answer in JSON", "Reply with one word", "Book a meeting"),
        *("Run the tests", "Open a pull request", "Add an error page", "Turn on debug logging"),
    ],
)
def test_no_starter_skill_fires_for_an_unrelated_request(text):
    assert fired(text) == []


def test_a_long_request_does_not_fire_by_two_words_of_a_skills_examples():
    text = "Suggest a cheap holiday for a family of five who love beaches, museums and hiking"
    assert fired(f"{text}, with a budget for each month and some rainy afternoon games") == []
