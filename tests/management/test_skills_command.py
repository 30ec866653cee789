import time
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from sotto_app.models import Skill

FILE = "---\nname: haiku\ndescription: Write haiku poems about seasons.\nodd: 1\n---\nCOUNT TO 17\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in/haiku").mkdir(parents=True)
    (tmp_path / "in/haiku/SKILL.md").write_text(FILE)
    (tmp_path / "in/haiku/run.py").write_text("print()")
    return tmp_path / "in"


@pytest.fixture
def skills(transactional_db):
    def run(*arguments):
        output = StringIO()
        call_command("skills", *map(str, arguments), stdout=output, stderr=output)
        return output.getvalue()

    return run


def test_a_dry_run_saves_nothing(skills, folder):
    assert "1 added" in skills("import", folder, "--dry-run")
    assert not Skill.objects.exists()


def test_a_bad_file_fails_the_command_after_the_rest_is_imported(skills, folder):
    (folder / "bad").mkdir()
    (folder / "bad/SKILL.md").write_text("No frontmatter.")
    with pytest.raises(CommandError, match="Not everything"):
        skills("import", folder)
    assert Skill.objects.get().name == "haiku"


@pytest.mark.parametrize("name", ["out", "out.zip"])
def test_an_export_imports_unchanged_and_overwrites_only_when_told(skills, folder, tmp_path, name):
    skills("import", folder)
    skills("export", tmp_path / name)
    assert "0 changed, 1 unchanged" in skills("import", tmp_path / name)
    with pytest.raises(CommandError, match="--replace"):
        skills("export", tmp_path / name)
    assert "1 exported" in skills("export", tmp_path / name, "--replace")


def test_match_says_what_fires_and_why(skills, folder):
    skills("import", folder)
    assert "haiku: The request shares the words" in skills("match", "haiku", "poems")
    assert "No skill would fire" in skills("match", "the time in Lima")


def test_a_server_loads_no_model_without_skills_and_gets_those_of_another_process(
    site, folder, upstream
):
    (site.folder / "skills").mkdir()
    variables = {"UPSTREAM_BASE_URL": upstream.url, "SOTTO_EMBEDDING_MODEL": site.folder / "model"}
    server = site.serve("--no-worker", PYTHONPROFILEIMPORTTIME=1, **variables)

    def has_skill():
        server.client.chat("Write haiku poems")
        return "COUNT TO 17" in str(upstream.bodies[-1])

    assert not has_skill()
    imported = {line.rpartition("|")[2].strip() for line in server.output.splitlines()}
    assert imported & {"uvicorn", "numpy", "onnxruntime", "tokenizers"} == {"uvicorn"}
    assert site.run("skills", "import", folder).returncode == 0
    time.sleep(1)  # The promise is about time, so this may not be waited for with `eventually`.
    assert has_skill()
