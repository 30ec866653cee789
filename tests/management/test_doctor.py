import io
import re

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from sotto_app.models import ApiKey, Model, Route, Run, Team, Tool, Upstream
from sotto_app.services.worker import heartbeat
from tests.support.environment import free_port
from tests.support.models import model_that
from tests.support.upstream import UPSTREAM_KEY, Raw, Say, refuse

LISTING = Raw({"data": [{"id": "llama3.1:latest"}]})


@pytest.fixture
def doctor(server, upstream):
    """Runs the command, and gives what it printed and whether it passed."""
    upstream.will(LISTING)

    def run(*arguments):
        out = io.StringIO()
        try:
            call_command("doctor", *arguments, stdout=out, stderr=out)
        except CommandError as error:
            return f"{out.getvalue()}{error}", False
        return out.getvalue(), True

    return run


def levels(text):
    return {name: level for level, name in re.findall(r"^(ok|warning|fault) +(.+?):", text, re.M)}


def verdicts(text):
    return dict(re.findall(r"^  (\w.+?) {2,}(yes|no|error) ", text, re.M))


def test_a_sound_installation_passes_and_spends_no_token(doctor, upstream):
    heartbeat.record_beat("worker", 0)
    text, passed = doctor()
    subjects = ["Database", "Broker", "Workers", "Upstream (default)", "Tools", "Matcher"]
    assert passed and [levels(text)[subject] for subject in subjects] == ["ok"] * 6
    assert [(seen.method, seen.path) for seen in upstream.seen] == [("GET", "/v1/models")]


def test_models_that_a_budget_would_refuse_are_named(doctor):
    Model.objects.create(name="unpriced")
    Model.objects.create(name="free", input_price=0)
    assert levels(doctor()[0])["Prices"] == "ok"
    ApiKey.objects.create(name="shop", monthly_budget=5)
    text, passed = doctor()
    assert passed and levels(text)["Prices"] == "warning"
    assert "refused unpriced, llama3.1:latest: no price" in text


def test_models_that_a_teams_budget_would_refuse_are_named(doctor):
    Model.objects.create(name="unpriced")
    ApiKey.objects.create(name="shop", team=Team.objects.create(name="Sales", monthly_budget=5))
    text, _ = doctor()
    assert levels(text)["Prices"] == "warning"
    assert "refused unpriced, llama3.1:latest: no price" in text


@pytest.mark.parametrize(
    ("reply", "fix"),
    [
        (refuse(f"Wrong key {UPSTREAM_KEY}", 401), "UPSTREAM_API_KEY"),
        (refuse("Not found.", 404), "/v1"),
        (Raw(b"<html>"), "/v1"),
        (refuse(f"Down \x1b[2J {UPSTREAM_KEY}", 503), "running"),
    ],
)
def test_an_upstreams_fault_comes_with_its_fix(doctor, upstream, reply, fix):
    upstream.will(reply)
    text, passed = doctor()
    assert not passed and re.search(rf"fault +Upstream \(default\).*\n +Fix: .*{fix}", text)
    assert UPSTREAM_KEY not in text and "\x1b" not in text


def test_an_upstream_that_lists_no_models_is_no_fault(doctor, upstream):
    upstream.will(refuse("Not found.", 404), refuse("'messages' is empty."))
    assert doctor()[1]


def test_a_routes_name_that_its_upstream_does_not_list_is_a_warning(doctor, upstream):
    own = Upstream.objects.create(name="own", base_url=upstream.url)
    for name in ("llama3.1", "lama"):
        Route.objects.create(model=Model.objects.create(name=name), upstream=own)
    assert "warning  Upstream own: It answers, but does not list lama.\n" in doctor()[0]


def test_all_that_is_broken_is_reported_in_one_run(doctor, upstream, redis_server, settings):
    closed = f"http://127.0.0.1:{free_port()}"
    Upstream.objects.create(name="down", base_url=closed)
    Upstream.objects.create(name="sealed", base_url=upstream.url, sealed_api_key="unreadable")
    Model.objects.create(name="spoiled", profile={"colour": "red"})
    Tool.objects.create(name="look", description="Looks.", url=closed)
    settings.REDIS_URL = redis_server.url
    redis_server.stop()
    text, passed = doctor()
    faults = {subject for subject, level in levels(text).items() if level == "fault"}
    assert faults == {"Upstream down", "Upstream sealed", "Model spoiled", "Tool look", "Broker"}
    assert not passed and text.count("Fix: ") >= 5


def test_having_no_worker_is_a_fault_once_a_run_waits(doctor, sotto, upstream):
    assert levels(doctor()[0])["Workers"] == "warning"
    sotto.chat()
    Run.objects.update(status="queued")
    assert levels(doctor()[0])["Workers"] == "fault"


def test_old_tables_are_reported_and_left_alone(doctor):
    recorder = MigrationRecorder(connection)
    recorder.record_unapplied("sessions", "0001_initial")
    try:
        assert "sotto migrate" in doctor()[0]
    finally:
        recorder.record_applied("sessions", "0001_initial")


def test_a_database_that_is_down_gives_exit_code_1_and_no_password(site):
    url = f"postgresql://sotto:hunter2@127.0.0.1:{free_port()}/sotto"
    done = site.run("doctor", DATABASE_URL=url)
    assert (done.returncode, levels(done.stdout)["Database"]) == (1, "fault")
    assert "Connection refused" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("traits", "works", "strategy", "profile"),
    [
        (
            {"reasons": "reasoning", "tools": True, "schemas": True},
            {"Native reasoning", "Tools", "JSON schema"},
            "visible_native",
            {},
        ),
        (
            {"reasons": "unopened", "tools": True},
            {"Native reasoning", "Tools"},
            "visible_native",
            {"opens_block": True},
        ),
        (
            {"tags": True, "schemas": True},
            {"Thinking tags", "Tools through the prompt", "JSON schema"},
            "prompted",
            {"tools": "prompted"},
        ),
        ({}, set(), "staged", {}),
    ],
)
def test_a_model_is_tried_and_what_fits_is_saved(
    doctor, upstream, traits, works, strategy, profile
):
    upstream.script = model_that(**traits)
    text, passed = doctor("some-model", "--save")
    found = {name for name, verdict in verdicts(text).items() if verdict == "yes"}
    assert passed and found == works | {"Answers", "Streaming"}
    assert list(Model.objects.values_list("strategy", "profile")) == [(strategy, profile)]
    assert "Its settings fit" in doctor("some-model")[0] and not Run.objects.exists()


def test_reasoning_tokens_without_text_mean_hidden_reasoning(doctor, upstream):
    usage = {"completion_tokens": 50, "completion_tokens_details": {"reasoning_tokens": 40}}
    upstream.will(Raw(Say("A half.").wire({}).body | {"usage": usage}))
    text, _ = doctor("some-model")
    assert "the strategy hidden_native" in text and verdicts(text)["Streaming"] == "no"


@pytest.mark.parametrize(("typed", "saved"), [("y\n", True), ("\n", False), (None, False)])
def test_nothing_is_saved_without_a_yes(doctor, upstream, monkeypatch, typed, saved):
    keyboard = io.StringIO(typed or "y\n")
    keyboard.isatty = lambda: typed is not None
    monkeypatch.setattr("sys.stdin", keyboard)
    upstream.script = model_that()
    doctor("some-model")
    assert Model.objects.exists() == saved


def test_a_passing_failure_is_not_taken_for_something_the_model_lacks(doctor, upstream):
    sound, limited = model_that(schemas=True), refuse("Slow down.", 429, {"Retry-After": "60"})
    upstream.script = lambda body: limited if "tools" in body else sound(body)
    text, passed = doctor("some-model", "--save")
    assert verdicts(text)["Tools"] == "error" and not passed and not Model.objects.exists()


def test_routes_that_need_different_settings_get_no_offer(doctor, new_upstream):
    model = Model.objects.create(name="mixed")
    for name, reasons in (("plain", None), ("native", "reasoning")):
        server = new_upstream()
        server.script = model_that(reasons=reasons)
        model.routes.create(upstream=Upstream.objects.create(name=name, base_url=server.url))
    assert "plain needs the strategy staged" in doctor("mixed", "--save")[0]
    assert Model.objects.get().strategy == ""


def test_a_model_that_does_not_answer_fails_with_the_upstreams_words(doctor, upstream):
    upstream.will(refuse("No model is called lama.", 404))
    text, passed = doctor("lama")
    assert "No model is called lama." in text and not passed and len(upstream.seen) == 1
