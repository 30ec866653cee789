import io
import os
import stat
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import pytest

from sotto_app.skills.bundle import load_skills, read_bytes, read_path, read_upload
from sotto_app.skills.skill import Limits


def skill_file(name):
    return f"---\nname: {name}\ndescription: About {name}.\n---\nBody.".encode()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in files.items():
            archive.writestr(path, data, method)
    return buffer.getvalue()


def write(root, files):
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


def contents(bundle):
    return {skill.name: skill.files for skill in bundle.skills}


def refused(bundle):
    return [problem.path for problem in bundle.problems if problem.refused]


@pytest.fixture(params=["folder", "zip", "upload"])
def read(request, tmp_path):
    return {
        "folder": lambda files, /, **limits: read_path(write(tmp_path, files), Limits(**limits)),
        "zip": lambda files, /, **limits: read_bytes(zipped(files), "all.zip", Limits(**limits)),
        "upload": lambda files, /, **limits: read_upload(files, Limits(**limits)),
    }[request.param]


def test_each_file_goes_to_the_nearest_skill_above_it(read):
    a = {"a/SKILL.md": skill_file("a"), "a/x/y.bin": b"\0\xff"}
    b = {"a/b/skill.md": skill_file("b"), "a/b/z": b""}
    bundle = read({"README.md": b"", **a, **b})
    assert contents(bundle) == {"a": {"x/y.bin": b"\0\xff"}, "b": {"z": b""}}
    assert (bundle.paths, bundle.problems) == ({"a": "a/SKILL.md", "b": "a/b/skill.md"}, [])


def test_a_nested_file_that_is_no_skill_stays_attached(read):
    bundle = read({"SKILL.md": skill_file("a"), "notes/skill.md": b"# Notes"})
    assert (contents(bundle), refused(bundle)) == ({"a": {"notes/skill.md": b"# Notes"}}, [])


def test_system_files_are_passed_over_and_not_counted(read):
    junk = ["__MACOSX/a/._SKILL.md", "a/.DS_Store", "a/._x", "a/Thumbs.db", "a/.git/HEAD"]
    bundle = read({"a/SKILL.md": skill_file("a")} | dict.fromkeys(junk, b"\0"), files=1)
    assert (contents(bundle), bundle.problems) == ({"a": {}}, [])


@pytest.mark.parametrize("bad", [b"no frontmatter", skill_file("a") + b"x" * 100])
def test_one_bad_or_oversize_file_does_not_stop_the_others(read, bad):
    bundle = read({"a/SKILL.md": bad, "b/SKILL.md": skill_file("b")}, skill_file_bytes=100)
    assert (contents(bundle), refused(bundle)) == ({"b": {}}, ["a/SKILL.md"])


def test_a_repeated_name_goes_to_the_folder_of_that_name(read):
    bundle = read({"a/SKILL.md": skill_file("b"), "b/SKILL.md": skill_file("b")})
    assert (bundle.paths, refused(bundle)) == ({"b": "b/SKILL.md"}, ["a/SKILL.md"])


@pytest.mark.parametrize(
    ("limit", "words"), [({"files": 1}, "1 files"), ({"total_bytes": 999}, "999 bytes")]
)
def test_an_import_past_a_limit_is_refused_whole(read, limit, words):
    bundle = read({"a/SKILL.md": skill_file("a"), "a/x": bytes(1000)}, **limit)
    assert not bundle.skills and words in bundle.problems[0].message


def test_an_import_without_skills_says_so(read):
    assert "no SKILL.md" in read({"README.md": b""}).problems[0].message


def test_a_windows_zip_reads_like_any_other():
    data = zipped({"a\\": b"", "a\\SKILL.md": skill_file("a"), "a\\x\\y.txt": b"y"})
    assert contents(read_bytes(data)) == {"a": {"x/y.txt": b"y"}}


@pytest.mark.parametrize("spelled", ["éé".encode(), "éééé".encode("cp437")])
def test_names_in_a_zip_that_does_not_state_their_encoding_are_read(spelled):
    data = zipped({"SKILL.md": skill_file("a"), "QQQQ": b""}).replace(b"QQQQ", spelled)
    [path] = contents(read_bytes(data))["a"]
    assert set(path) == {"é"}


@pytest.mark.parametrize(
    "path", ["../x", "a/../../x", "/x", "..\\x", "C:\\x", "a/x\n", "a/SKILL.md/x", "x" * 300]
)
def test_a_path_that_could_not_be_written_inside_the_folder_is_refused(path):
    bundle = read_bytes(zipped({"a/SKILL.md": skill_file("a"), path: b"x"}))
    assert contents(bundle) == {"a": {}} and len(refused(bundle)) == 1


def test_a_link_in_a_zip_is_refused():
    link = zipfile.ZipInfo("a/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    bundle = read_bytes(zipped({"a/SKILL.md": skill_file("a"), link: b"../other"}))
    assert (contents(bundle), refused(bundle)) == ({"a": {}}, ["a/link"])


def test_links_and_pipes_in_a_folder_are_refused(tmp_path):
    write(tmp_path, {"a/SKILL.md": skill_file("a"), "outside": b"private"})
    (tmp_path / "a/file").symlink_to(tmp_path / "outside")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "a/pipe")
    bundle = read_path(tmp_path / "a")
    assert (contents(bundle), refused(bundle)) == ({"a": {}}, ["file", "loop", "pipe"])


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zip_that_understates_a_size_is_not_unpacked(method):
    data = bytearray(zipped({"SKILL.md": bytes(20_000_000)}, method))
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 10)
    read_bytes(skill_file("a"))  # so that imports are not counted below
    tracemalloc.start()
    bundle = read_bytes(bytes(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused(bundle) == ["SKILL.md"] and peak < 2_000_000


def test_a_zip_damaged_at_any_byte_gives_skills_or_a_refusal():
    data = zipped({"a/SKILL.md": skill_file("a"), "a/x": b"x" * 50})
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + b"\xff" + data[at + 1 :]):
            bundle = read_bytes(damaged, "a.zip")
            assert bundle.skills or refused(bundle)


def test_a_lone_file_without_a_name_is_called_after_the_file():
    assert contents(read_bytes(b"---\ndescription: d\n---\n", "notes.md")) == {"notes": {}}


def test_a_missing_path_is_refused_but_loads_as_no_skills(tmp_path):
    assert refused(read_path(tmp_path / "none")) == ["none"]
    assert load_skills(tmp_path / "none") == []


def test_load_skills_logs_and_skips_a_bad_file(tmp_path, caplog):
    write(tmp_path, {"a/SKILL.md": b"---\n", "b/SKILL.md": skill_file("b")})
    assert [skill.name for skill in load_skills(str(tmp_path))] == ["b"]
    assert "a/SKILL.md:1: refused" in caplog.text


def test_the_loader_imports_with_the_standard_library_alone(pytestconfig):
    command = [sys.executable, "-S", "-c", "from sotto_app.skills.bundle import load_skills"]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == 0
