import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.skills.skill import Skill
from sotto_app.skills.skill_file import parse_skill, render_skill

CLEAN = "---\nname: notes\ndescription: Take notes.\nkeywords: jot, to do\n---\n\nOne.\n\nTwo.\n"
HEAD = "name: notes\ndescription: Take notes.\n"


def parse(frontmatter):
    return parse_skill(f"---\n{frontmatter}\n---\nBody.".encode(), "notes/SKILL.md")


def read(frontmatter):
    skill, problems = parse(frontmatter)
    assert skill, problems
    return skill


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \n" + CLEAN,
        CLEAN.replace("---", "---  "),
        CLEAN.replace("name", "Name").replace("description", "DESCRIPTION"),
        CLEAN.replace(": ", ":"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(": ", ":\xa0").replace("to do", "to\xa0do"),
        CLEAN.replace("\nname", "\n# a comment\n\nname"),
        CLEAN.replace("jot, to do", "[Jot, 'to do']"),
        CLEAN.replace("jot, to do", "jot; to do;"),
        CLEAN.replace("jot, to do", "\n- jot\n- to do"),
        CLEAN.replace("jot, to do", "\n\t- jot\n\t- to do"),
        CLEAN.replace("jot, to do", "\n\xa0\xa0-\xa0jot\n\xa0\xa0-\xa0to do"),
        CLEAN.replace("jot, to do", '"jot", "to do"'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text):
    skill, _ = parse_skill(text.encode())
    assert skill == Skill("notes", "Take notes.", "One.\n\nTwo.", ["jot", "to do"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (">\n  One\n  two.", "One two."),
        ("|-\n  One\n  ---\n  two.", "One\n---\ntwo."),
        ("\n  One\n  two.", "One two."),
        (r'"Say \"hi\" \u00e9"', 'Say "hi" é'),
        ("'It''s here'", "It's here"),
        ("One --- two", "One --- two"),
        ("Use when: asked # always", "Use when: asked # always"),
        ("Use when: asked,\n  or told: twice", "Use when: asked, or told: twice"),
        ("\n  Use when: asked", "Use when: asked"),
        (">\nNot indented.", "Not indented."),
        ("@mentions and `code`", "@mentions and `code`"),
        ("*Bold* claims", "*Bold* claims"),
        ("!important things", "!important things"),
        ("[Beta] Notes", "[Beta] Notes"),
        ("'It's here'", "It's here"),
        ('"Say "hi" now"', 'Say "hi" now'),
        ('"this" or "that"', '"this" or "that"'),
        ("yes", "yes"),
        ("1.10", "1.10"),
    ],
)
def test_a_description_reads_as_its_author_meant(written, meant):
    skill = read(f"description: {written}\nname: notes")
    assert (skill.name, skill.description) == ("notes", meant)


def test_a_fault_in_one_nested_value_costs_no_other():
    skill, problems = parse(
        "name: notes\ndescription: >\n  Take\n  notes.\n"
        "extra:\n  on: [a, @b]\n  steps:\n    - @c\n    - run: d\n      in: e"
    )
    assert skill.description == "Take notes."
    assert skill.frontmatter == {
        "extra": {"on": ["a", "@b"], "steps": ["@c", {"run": "d", "in": "e"}]}
    }
    assert [(p.line, p.refused) for p in problems] == [(7, False), (9, False)]


def test_nested_keywords_are_not_taken_as_ours():
    skill = read(HEAD + "metadata:\n  keywords: a, b")
    assert (skill.keywords, skill.frontmatter) == ([], {"metadata": {"keywords": "a, b"}})


def test_keywords_keep_their_spelling():
    assert read(HEAD + "keywords: [no, 007, 3.10, null]").keywords == ["no", "007", "3.10", "null"]


@pytest.mark.parametrize("key", ["counter_examples", "counter-examples", "Counter Examples"])
def test_examples_and_counter_examples_are_read(key):
    skill = read(f"{HEAD}examples:\n- One, two\n- Fix this: it broke\n{key}: [No]")
    assert (skill.examples, skill.counter_examples) == (["One, two", "Fix this: it broke"], ["No"])


def test_another_tools_examples_are_kept_but_not_used():
    skill = read(HEAD + "examples:\n- input: a\n  output: b")
    assert skill.examples == []
    assert skill.frontmatter == {"examples": [{"input": "a", "output": "b"}]}


@pytest.mark.parametrize(("written", "flag"), [("true", True), ("'Yes'", True), ("'false'", False)])
def test_flags_are_read(written, flag):
    skill = read(f"{HEAD}disable-model-invocation: {written}\nalways_on: {written}")
    assert (skill.by_name_only, skill.always_on) == (flag, flag)


def test_unknown_keys_become_json_without_being_respelled():
    skill = read(HEAD + "x: {1: 2026-01-31, on: 1.10, c: .nan, d: 3, e: 0.5, f: ~, g: true}")
    assert skill.frontmatter == {
        "x": {"1": "2026-01-31", "on": "1.10", "c": ".nan", "d": 3, "e": 0.5, "f": None, "g": True}
    }


def test_ordinary_aliases_and_merges_are_expanded():
    assert read(HEAD + "a: &a {x: 1, y: 1}\nb: {<<: *a, y: 2}").frontmatter["b"] == {"x": 1, "y": 2}


def test_a_skill_without_a_name_takes_its_folders_or_else_its_headings():
    data = b"---\ndescription: d\n---\n# Release Notes"
    assert parse_skill(data, "a/news/SKILL.md")[0].name == "news"
    assert parse_skill(data)[0].name == "release-notes"


@pytest.mark.parametrize(
    ("frontmatter", "line", "words"),
    [
        ("description: d", 1, "no `name`"),
        ("description: d\nname: Notes", 3, "Try notes"),
        ("description: d\nname: other", 3, "differs from the folder"),
        ("name: notes\ndescription: Fix bug #12", 3, "starts a comment"),
        (HEAD + "description: Again.", 4, "given twice"),
        (HEAD + "metadata: {a: [b]}", 4, "`key: text` pairs"),
        ("name: notes\nkeywords: jot", 1, "Add a description"),
    ],
)
def test_a_warning_names_the_line_and_keeps_the_skill(frontmatter, line, words):
    skill, [problem] = parse(frontmatter)
    assert skill and not problem.refused
    assert problem.line == line and words in problem.message


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("frontmatter", "words"),
    [
        ("name: notes", "no description"),
        (HEAD + ALIAS_BOMB, "aliases"),
        ("broken: @\n" + HEAD + ALIAS_BOMB, "aliases"),
        (f"{HEAD}a: &a {'x' * 50_000}\nb: [*a, *a, *a]", "aliases"),
        (HEAD + "a: " + "[" * 50 + "]" * 50, "nested"),
        (HEAD + "a: " + "[" * 50_000 + "]" * 50_000, "nested"),
        (HEAD + "a:\n" + "- " * 50_000, "nested"),
        (HEAD + "a: b\n" * 20_000, "lines"),
        (HEAD + r'a: "\0"', "NUL"),
        (HEAD + "disable-model-invocation: maybe", "true or false"),
        ("description: d\nname: " + "n" * 300, "Shorten"),
    ],
    ids=lambda value: value[-20:],
)
def test_unusable_frontmatter_is_refused(frontmatter, words):
    skill, [problem] = parse(frontmatter)
    assert skill is None and problem.refused and words in problem.message


@pytest.mark.parametrize(
    ("data", "start"),
    [
        (b"", "SKILL.md:1: refused: The file is empty"),
        (b"# Notes", "SKILL.md:1: refused: The file does not start with frontmatter"),
        (b"\n---\nname: a", "SKILL.md:2: refused: The frontmatter never ends"),
        (CLEAN.encode() + b"caf\xe9", "SKILL.md:10: refused: The file is not UTF-8"),
        (CLEAN.encode() + b"\0", "SKILL.md:10: refused: The file has a NUL"),
    ],
)
def test_a_refusal_gives_path_line_and_cause(data, start):
    skill, [problem] = parse_skill(data)
    assert skill is None and str(problem).startswith(start)


PIECES = [
    *("name: ", "description: ", "keywords: ", "Keywords: ", "examples:", "metadata:", "key: "),
    *("sotto-examples: ", "always-on: ", "\n", "\n", "\n  ", "\n    ", "\n- ", "- ", "? ", ": "),
    *("&a ", "*a", "<<: ", "!!str ", "!x ", "---", "...", "1.10", "null", "yes", "two words"),
    *(r'"\0"', r'"\ud800"', r'"\r"', r"\u0000", '["', '"]'),
    *"[]{},#>|@%'\"\\ \t\r\x1b\x85\xa0\u2028\ufeffé",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_frontmatter_is_refused_or_can_be_stored_and_written_back(text):
    skill, problems = parse(HEAD + text)
    assert (skill is None) == any(problem.refused for problem in problems)
    if skill:
        json.dumps(vars(skill), allow_nan=False, ensure_ascii=False).encode()
        assert parse_skill(render_skill(skill).encode())[0] == skill


@pytest.mark.shared
def test_public_skill_files_read_as_expected():
    root = Path("../shared/skills/skill-files")
    rows = [json.loads(line) for line in (root / "expected.jsonl").read_bytes().splitlines()]
    skills = [parse_skill((root / row["path"]).read_bytes(), row["path"])[0] for row in rows]
    assert len(rows) == 60
    assert [(s.name, s.description, s.keywords) for s in skills] == [
        (row["name"], row["description"], []) for row in rows
    ]
