"""The benchmark of answers, on the scripted upstream."""

import json

import pytest

from benchmarks.answers.cache import CachingProxy
from benchmarks.answers.cases import RULE_SKILLS, read_questions
from benchmarks.answers.compare import WARM_UP_QUESTIONS, Comparison, choose_cases
from benchmarks.answers.report import format_table
from tests.support.upstream import Say


def answer_by_seed(body):
    if body["messages"][0]["role"] != "system":
        return Say("I would guess 1,000.")
    return Say("<thinking>Hm.</thinking>" + ("1000" if body["seed"] == 1 else "7"))


def test_settings_are_graded_and_share_the_calls_that_they_have_in_common(
    sotto, upstream, configure, tmp_path
):
    rows = [
        {"question": f"Q{n}", "answer": f"So.\n#### {a}"} for n, a in enumerate([7, 7, 7, 1000])
    ]
    file = tmp_path / "questions.jsonl"
    file.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    cases = choose_cases(["alone", "default:2", "vote-3", "rules-off:1"], read_questions(file))
    upstream.script = answer_by_seed
    with CachingProxy(upstream.url, tmp_path / "cache") as proxy:
        configure(UPSTREAM_BASE_URL=proxy.url)
        results = Comparison(proxy, sotto, "scripted", 2).run(cases, tmp_path / "log")
    alone, default, vote, _ = format_table(results).splitlines()[2:]
    assert "| 4 | **25** (5 to 70) |  |  | 0% | 1.0 | 20 | 4 |" in alone
    assert "| 2 | **0** (0 to 66) | +0 (+0 to +0) |  | 100% | 1.0 |" in default
    assert "| 4 | **75** (30 to 95) | +50 (-35 to +100) |  | 100% | 3.0 | 60 |" in vote
    assert len(upstream.seen) == WARM_UP_QUESTIONS + 4 + 4 * 3 + 1
    assert "The Shop Team" in json.dumps(upstream.bodies)


@pytest.mark.parametrize(
    ("skill", "good", "bad"),
    [
        ("shop-reply", "Hello,\nIt is sent.\nThe Shop Team", "Hello,\nSorry.\nThe Shop Team"),
        ("shop-reply", "Hello. The Shop Team.", "Hello. The Shop Team. Call us."),
        ("product-line", "Your " + "big " * 19, "Your " + "big " * 20),
        ("product-line", "It warms you.", "It warms you!"),
        ("quick-tips", "Tip: a\nTip: b\n\nTip: c", "Tip: a\nb\nTip: c"),
        ("quick-tips", "Tip: a\nTip: b\nTip: c", "Tip: a\nTip: b\nTip: c\nTip: d"),
    ],
)
def test_a_skill_s_rules_are_checked(skill, good, bad):
    assert RULE_SKILLS[skill].is_followed(good)
    assert not RULE_SKILLS[skill].is_followed(bad)
