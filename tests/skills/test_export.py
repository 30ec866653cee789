from dataclasses import replace

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from sotto_app.skills.bundle import read_bytes, read_path
from sotto_app.skills.export import export_folders, export_zip
from sotto_app.skills.skill import Skill

FULL = Skill(
    "notes",
    "Take notes: all of them.",
    "One.\n\n---\n\nTwo.",
    keywords=["PR", "one, two"],
    examples=["Jot this down", "Two\nlines"],
    counter_examples=["Play a note"],
    always_on=True,
    frontmatter={"license": "MIT", "metadata": {"keywords": "theirs", "version": "1.10"}},
    files={"assets/logo.png": b"\x89PNG\0\r\n", "scripts/é.py": b""},
)

texts = st.text(
    st.sampled_from("\n\r \t-:#'\"[]\\~\x85\xa0\u2028\ufeff")
    | st.characters(codec="utf-8", min_codepoint=1),
    max_size=12,
) | st.sampled_from(["no", "oN", "null", "1.10", "1", "---", "<<", '["a"]', "2026-01-31"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
skills = st.builds(
    Skill,
    name=texts.map(lambda text: " ".join(text.split())).filter(bool),
    description=texts.map(str.strip).filter(bool),
    body=texts.map(lambda text: text.replace("\r", "").strip()),
    keywords=st.lists(texts, max_size=3),
    examples=st.lists(texts, max_size=3),
    counter_examples=st.lists(texts, max_size=3),
    always_on=st.booleans(),
    by_name_only=st.booleans(),
    frontmatter=st.fixed_dictionaries({}, optional={"x": values, "metadata": values.filter(bool)}),
    files=st.dictionaries(st.sampled_from(["a", "b/c.bin", "é f"]), st.binary(max_size=9)),
)


@given(skills)
@example(replace(FULL, frontmatter={"x": [10**15, 1e-05, 1.5e300]}))
def test_import_after_export_loses_nothing(skill):
    assert read_bytes(export_zip([skill])).skills == [skill]


def test_exported_folders_read_back_without_a_warning(tmp_path):
    assert export_folders([FULL], tmp_path) == [tmp_path / "notes"]
    bundle = read_path(tmp_path)
    assert (bundle.skills, bundle.problems) == ([FULL], [])


def test_an_export_has_only_the_specifications_keys(tmp_path):
    [folder] = export_folders([FULL], tmp_path)
    keys = yaml.safe_load((folder / "SKILL.md").read_text("utf-8").split("---\n")[1])
    assert list(keys) == ["name", "description", "license", "metadata"]
    assert {type(value) for value in keys["metadata"].values()} == {str}


def test_any_name_gets_its_own_folder_inside_the_destination(tmp_path):
    named = [Skill(name, "d", "b") for name in ("../A b", "a-b", "..")]
    assert [folder.name for folder in export_folders(named, tmp_path)] == ["a-b", "skill", "a-b-2"]
    assert read_path(tmp_path).paths["a-b"] == "a-b/SKILL.md"


def test_an_existing_folder_is_replaced_only_when_asked(tmp_path):
    export_folders([FULL], tmp_path)
    bare = replace(FULL, files={})
    with pytest.raises(FileExistsError):
        export_folders([bare], tmp_path)
    assert read_path(tmp_path).skills == [FULL]
    export_folders([bare], tmp_path, replace=True)
    assert read_path(tmp_path).skills == [bare]


@pytest.mark.parametrize("path", ["../x", "/x", "a\\b", "skill.md", ""])
def test_a_file_that_would_land_elsewhere_stops_the_export(path):
    with pytest.raises(ValueError, match="cannot be exported"):
        export_zip([replace(FULL, files={path: b""})])
