import io
import json
import threading

import openpyxl
import pytest

from sotto_app.models import Run, RunFile, Skill
from sotto_app.services.operations import doctor, retention
from sotto_app.services.skills import transfer
from sotto_app.services.tools import scripts
from tests.support.environment import eventually
from tests.support.scripts import (
    attach,
    converse,
    enable_scripts,
    import_skill,
    require_sandbox,
    run_script,
)
from tests.support.tools import offered, results
from tests.support.upstream import Say

FILES = {"scripts/sh.sh": '\ufeff# Saved on Windows\r\neval "$1"\r\n', "notes.txt": "Notes."}


@pytest.fixture
def kit(sotto):
    require_sandbox()
    import_skill(sotto, FILES)
    enable_scripts(sotto)


def sh(code, **more):
    return run_script("scripts/sh.sh", code, **more)


def is_offered(client, upstream):
    upstream.will(Say("Hello."))
    client.chat(skills=["kit"])
    return "run_skill_script" in offered(upstream.bodies[-1])


def list_files(client, run_id):
    return client.get(f"/api/runs/{run_id}/files/").json()["results"]


def test_scripts_are_offered_only_while_the_approved_files_are_unchanged(sotto, upstream):
    require_sandbox()
    import_skill(sotto, FILES)
    assert not is_offered(sotto, upstream)
    enable_scripts(sotto)
    read = sotto.get("/api/skills/kit/").json()
    assert sotto.put("/api/skills/kit/", json=read | {"body": "New."}).status_code == 200
    assert is_offered(sotto, upstream)

    import_skill(sotto, FILES | {"scripts/sh.sh": "echo changed"})
    assert not is_offered(sotto, upstream)
    assert sotto.get("/api/skills/kit/").json()["scripts_enabled"] is False
    stale = {"scripts_enabled": True, "version": read["version"]}
    assert sotto.patch("/api/skills/kit/", json=stale).status_code == 409
    enable_scripts(sotto)
    sotto.patch("/api/skills/kit/", json={"scripts_enabled": False})
    assert not is_offered(sotto, upstream)


def test_only_a_superuser_enables_scripts_in_the_admin(sotto, member, admin_client):
    import_skill(sotto, {"run.py": "print('<b>seen</b>')"})
    page, author = (
        f"/admin/sotto_app/skill/versions/{Skill.objects.get().live_id}/scripts/",
        member("Skill author"),
    )
    assert "&lt;b&gt;seen" in author.get(page).text
    assert author.post(page, {"enable": "yes"}).status_code == 403
    assert not Skill.objects.get().live.scripts_enabled
    admin_client.post(page, {"enable": "yes"})
    assert Skill.objects.get().live.scripts_enabled


def test_files_last_for_the_run_and_only_its_readers_get_them(kit, new_client, upstream, reviewer):
    owner = new_client(allowed_tools=[])
    run_id, first, second = converse(
        owner,
        upstream,
        sh(
            "mkdir out; cat in.txt own /skill/notes.txt > out/a.html; touch gone",
            write_files={"own": "B"},
        ),
        sh("rm gone own; cat out/a.html; exit 2"),
        messages=attach("Go.", {"../in.txt": b"A"}),
    )
    assert first["files"] == ["gone", "out/a.html", "own"]
    assert second == {"exit_code": 2, "files": [], "stdout": "ABNotes.", "stderr": ""}
    assert list_files(owner, run_id) == [{"name": "out/a.html", "size": 8}]
    page = f"/admin/sotto_app/run/{run_id}/"
    assert "file/?name=out/a.html" in reviewer.get(page).text
    address = f"/api/runs/{run_id}/files/out/a.html"
    for file in owner.get(address), reviewer.get(f"{page}file/?name=out/a.html"):
        assert file.content == b"ABNotes."
        assert file.headers["Content-Type"] == "application/octet-stream"
        assert file.headers["Content-Disposition"].startswith("attachment")
    assert new_client().get(address).status_code == 404
    assert converse(owner, upstream, sh("ls"))[1]["stdout"] == ""


def test_bad_calls_and_passed_caps_are_explained_to_the_model(kit, sotto, upstream, configure):
    configure(SOTTO_SCRIPT_DISK_BYTES=2**20, SOTTO_TOOL_RESULT_CHARACTERS=2000)
    run_id, *answers = converse(
        sotto,
        upstream,
        run_script("../../bin/sh"),
        run_script("notes.txt"),
        sh("true", skill="other"),
        sh("true", write_files={"../out": ""}),
        sh("head -c 2000000 /dev/zero > large"),
        sh("seq 100000"),
    )
    causes = ["no such script"] * 2 + [
        "one of: kit",
        "leaves",
        "disk limit of 1 MB",
        "output limit",
    ]
    for answer, cause in zip(answers, causes, strict=True):
        assert cause in answer["error"]
    assert list_files(sotto, run_id) == []


def test_without_a_sandbox_nothing_runs_and_the_cure_is_named(
    kit, sotto, upstream, monkeypatch, tmp_path, admin_client
):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(scripts, "_working_sandboxes", set())
    assert not is_offered(sotto, upstream)
    page = admin_client.get(f"/admin/sotto_app/skill/{Skill.objects.get().pk}/change/")
    assert "install the package bubblewrap" in page.text
    [finding] = [each for each in doctor.check_installation() if each.subject == "Scripts"]
    assert finding.level == "fault" and "bubblewrap" in finding.detail


def test_a_call_can_need_approval_and_another_process_finds_the_files(
    kit, sotto, upstream, new_worker
):
    sotto.patch("/api/tools/run_skill_script/", json={"needs_approval": True}).raise_for_status()
    upstream.will(sh("cp in.txt a"), sh("cat a"), Say("Done."))
    run_id = sotto.chat(attach("Go.", {"in.txt": b"kept"}), skills=["kit"]).run_id
    run = Run.objects.filter(pk=run_id)
    assert run.get().status == "awaiting_approval" and not RunFile.objects.exists()
    for status in "awaiting_approval", "completed":
        sotto.post(f"/api/runs/{run_id}/approve/", json={}).raise_for_status()
        worker = new_worker()
        eventually(run.filter(status=status).exists)
        worker.stop()
    assert json.loads(results(upstream.bodies[-1])[-1])["stdout"] == "kept"


def test_a_key_that_keeps_no_text_has_its_files_encrypted_and_then_deleted(
    kit, new_client, upstream
):
    client, hold = new_client(keep_no_text=True), threading.Event()
    upstream.will(sh("echo private > private.txt"), sh("cat *"), Say("Done.", hold=hold))
    request = threading.Thread(target=client.chat, kwargs={"skills": ["kit"]})
    request.start()
    eventually(lambda: len(upstream.seen) == 3)
    [row] = RunFile.objects.values()
    hold.set()
    request.join()
    assert "private" not in str(row) + str(bytes(row["data"]))
    assert json.loads(results(upstream.bodies[-1])[-1])["stdout"] == "private\n"
    assert not RunFile.objects.exists()


@pytest.mark.parametrize("way", ["retention", "erasure", "deletion"])
def test_files_go_with_their_runs_text(kit, sotto, upstream, way):
    upstream.will(sh("touch made"), Say("Done."))
    body = {"model": "scripted", "input": "Go.", "skills": ["kit"], "user": "ann"}
    reply = sotto.post("/v1/responses", json=body).json()
    assert RunFile.objects.exists()
    if way == "retention":
        retention.prune(0)
    elif way == "erasure":
        sotto.post("/api/runs/forget/", json={"end_user": "ann"})
    else:
        sotto.delete(f"/v1/responses/{reply['id']}")
    assert not RunFile.objects.exists()


@pytest.mark.parametrize(
    "data",
    [
        b'Region,Sales,Note\nNorth,"1,200.5",=1+1\nSouth,3,\nNorth,0.5,\n',
        "\ufeffregion;Sales;Note\r\n\r\nNorth;1.200,5;=1+1\r\nSouth;3\r\nNorth;0,5;\r\n".encode(),
    ],
)
def test_the_starter_skill_turns_a_csv_file_into_a_workbook(sotto, upstream, data):
    require_sandbox()
    transfer.import_skills_dir()
    enable_scripts(sotto, "csv-summary")
    script = run_script(
        "scripts/summarize.py", "s.csv", "--group-by", "Region", skill="csv-summary"
    )
    upstream.will(script, Say("Done."))
    answer = sotto.chat(attach("Summarize this CSV file into a spreadsheet", {"s.csv": data}))

    sent = upstream.bodies[0]["messages"][-1]["content"]
    assert [part["type"] for part in sent] == ["text", "text"] and "s.csv" in sent[1]["text"]
    assert "North,2,1201.0" in results(upstream.bodies[-1])[0]
    file = sotto.get(f"/api/runs/{answer.run_id}/files/summary.xlsx")
    workbook = openpyxl.load_workbook(io.BytesIO(file.content))
    assert list(workbook["Totals"].values)[1:] == [("North", 2, 1201), ("South", 1, 3)]
    assert (workbook["Data"]["C2"].value, workbook["Data"]["C2"].data_type) == ("=1+1", "s")


def test_a_worker_that_died_after_storing_files_does_not_repeat_the_script(
    kit, sotto, upstream, new_worker
):
    upstream.will(sh("echo once >> log"), Say("Done."))
    body = {"model": "scripted", "input": "Go.", "skills": ["kit"], "background": True}
    sotto.post("/v1/responses", json=body).raise_for_status()
    run, first = Run.objects.all(), new_worker()
    eventually(run.filter(status="completed").exists)
    first.stop()
    # This is what is stored between the commit of a call's files and that of its result.
    steps = run.get().steps
    steps.filter(position__gt=steps.get(type="tool_started").position).delete()
    run.get().replies.all().delete()
    run.update(status="queued", outcome=None)

    new_worker()
    eventually(run.filter(status="completed").exists)
    assert "It wrote log" in results(upstream.bodies[-1])[0]
    assert bytes(RunFile.objects.get().data) == b"once\n"
