from dataclasses import replace

import pytest

from sotto_app.skills.skill import Skill, check_skill

GOOD = Skill("notes", "Take notes.", "Be brief.")


def findings(**changes):
    return [(finding.field, finding.advice) for finding in check_skill(replace(GOOD, **changes))]


@pytest.mark.parametrize("name", ["a", "pdf-2", "café", "a" * 64])
def test_a_skill_within_the_rules_has_no_findings(name):
    assert findings(name=name, description="d" * 1024, frontmatter={"metadata": {"a": "b"}}) == []


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("name", name) for name in ("", "A", "a b", "a_b", "-a", "a-", "a--b", "a" * 65)),
        ("description", " "),
        ("description", "d" * 1025),
        ("examples", ["a\0"]),
        ("frontmatter", {"compatibility": "c" * 501}),
        ("frontmatter", {"allowed-tools": ["Read"]}),
        ("frontmatter", {"metadata": {"version": 1}}),
        ("files", {"../x": b""}),
        ("files", {"a": b"", "a/b": b""}),
    ],
)
def test_a_broken_rule_is_reported_on_its_field(field, value):
    assert findings(**{field: value}) == [(field, False)]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("body", ""),
        ("body", "a\n" * 501),
        ("body", "a " * 5001),
        ("frontmatter", {"author": "me"}),
        ("files", {"a/SKILL.md": b""}),
    ],
    ids=["empty", "lines", "tokens", "extra key", "nested skill"],
)
def test_what_is_only_unwise_is_advice(field, value):
    assert findings(**{field: value}) == [(field, True)]
