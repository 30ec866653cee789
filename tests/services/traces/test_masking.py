import json

import pytest
from django.apps import apps
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.models import Replay, Run, Setup, StoredStep, Team
from sotto_app.services.operations import retention
from sotto_app.services.review import indexing
from sotto_app.services.traces.masking import mask_text
from tests.support.client import user
from tests.support.responses import respond, retrieve
from tests.support.runs import reaches
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call, refuse

EMAIL = "okapi@example.com"
QUESTION, ANSWER = f"Write to {EMAIL}.", f"I wrote to {EMAIL}."
FOUND = [
    (EMAIL, "[email]"),
    ("josé.o'neil+shop@mail.example.co.uk", "[email]"),
    ("okapi%40example.com", "[email]"),
    ("okapi%@example.com", "[email]"),
    ("+44 20 7946 0958", "[phone]"),
    ("+14155552671", "[phone]"),
    ("(415) 555-2671", "[phone]"),
    ("4111111111111111", "[card]"),
    ("5555-5555-5555-4444", "[card]"),
    ("3782 822463 10005", "[card]"),
    ("DE89 3704 0044 0532 0130 00", "[iban]"),
    ("sk-proj-" + "a1" * 20, "[secret]"),
    ("ghp_" + "a1" * 18, "[secret]"),
    ("AKIA" + "A1" * 8, "[secret]"),
]


@given(
    st.sampled_from(FOUND),
    st.sampled_from(["", "a\n", "a\t", "is ", "<", '"', "to:"]),
    st.sampled_from(["", ".", "\n1", ", b", ">", '"', "号"]),
)
def test_a_value_is_masked_in_plain_text_and_inside_json(found, before, after):
    text, expected = (before + each + after for each in found)
    assert mask_text(text) == expected
    assert json.loads(mask_text(json.dumps({"text": text}))) == {"text": expected}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"card": 4111111111111111}', '{"card": "[card]"}'),
        ("卡号4111 1111 1111 1111 123", "卡号[card] 123"),
        ("2024 4111 1111 1111 1111", "2024 [card]"),
        ("BE68 5390 0754 7034 EUR", "[iban] EUR"),
        ("C:\\users\\x and CORP\\ursula@example.com", "C:\\users\\x and CORP\\[email]"),
        ('DB_PASSWORD="hunter2hunter2"', 'DB_PASSWORD="[secret]"'),
        ("postgres://app:hunter2@db/app", "postgres://app:[secret]@db/app"),
        ("Bearer abcdefghijklmnopqrstuvwxyz", "Bearer [secret]"),
        ("-----BEGIN RSA PRIVATE KEY-----\nAAAA\n-----END RSA PRIVATE KEY-----!", "[secret]!"),
    ],
)
def test_only_the_value_is_masked(text, expected):
    assert mask_text(text) == expected


def test_what_only_looks_personal_stays():
    text = (
        "At 1767225600006 order 4155552671 cost 0.4111111111111111, or 4111111111111112. "
        "2026-01-31 12:00:00+02:00 41111111-1111-4111-8111-111111111111 react@18.2.0 "
        "token = read_token(request) max_tokens=100000000 risk-assessment-for-the-year-2026 "
        "1+2345678 10.200.100.1000"
    )
    assert mask_text(text) == text


def tables_with_the_address():
    indexing.catch_up()
    models = apps.get_app_config("sotto_app").get_models()
    return [each.__name__ for each in models if "okapi" in str(list(each._base_manager.values()))]


@pytest.fixture
def masked(new_client, upstream):
    upstream.will(Say(f"<thinking>Hm, {EMAIL}.</thinking>{ANSWER}"))
    return new_client(mask_personal_data=True)


@pytest.fixture
def with_tool(sotto, masked, upstream, new_upstream):
    def add(**flags):
        tool = new_upstream()
        tool.will(Raw(f"found {EMAIL}".encode()))
        add_tool(sotto, tool, **flags)
        upstream.will(Say(tool_calls=[call("look", to=EMAIL)]), Say(ANSWER))
        return tool

    return add


def test_the_model_and_the_client_get_the_text_and_the_trace_masks(masked, upstream, stream):
    answer = masked.chat(QUESTION, stream=stream, metadata={"for": EMAIL})
    masked.post(f"/api/runs/{answer.run_id}/feedback/", json={"note": QUESTION}).raise_for_status()
    assert QUESTION in str(upstream.bodies[0])
    assert answer.content == ANSWER
    assert tables_with_the_address() == []
    shown = masked.get(f"/api/runs/{answer.run_id}/").text
    assert "Write to [email]." in shown and "I wrote to [email]." in shown


def test_a_team_masks_for_all_its_keys_and_errors_too(new_client, upstream):
    upstream.will(refuse(f"Cannot write to {EMAIL}."))
    client = new_client(team=Team.objects.create(name="Support", mask_personal_data=True))
    assert EMAIL in client.chat(QUESTION).error["message"]
    assert tables_with_the_address() == []
    assert "[email]" in Run.objects.get().error


def test_a_paused_run_resumes_with_the_real_text(sotto, masked, upstream, with_tool, worker):
    tool = with_tool(needs_approval=True)
    run_id = masked.chat(QUESTION, server_tools=["look"]).run_id
    assert tables_with_the_address() == []
    assert sotto.post(f"/api/runs/{run_id}/fork/", json={"position": 0}).status_code == 409

    sotto.post(f"/api/runs/{run_id}/approve/", json={}).raise_for_status()
    reaches(run_id, "completed")
    assert tool.bodies == [{"to": EMAIL}]
    assert QUESTION in str(upstream.bodies[-1]) and "[email]" not in str(upstream.bodies)
    assert tables_with_the_address() == []
    assert not Setup.objects.exclude(sealed_plan=None).exists()
    assert not StoredStep.objects.exclude(sealed_body=None).exists()
    assert EMAIL not in sotto.get(f"/api/runs/{run_id}/").text


def test_a_next_turn_gets_real_tool_results_or_none_and_a_fork_only_masks(
    sotto, masked, upstream, with_tool, worker
):
    with_tool()
    upstream.will(Say(tool_calls=[call("look", to=EMAIL)]), Say("Done."))
    masked.chat("Look.", server_tools=["look"])
    history = [user("Look."), {"role": "assistant", "content": "Done."}, user("More.")]
    second = masked.chat(history, server_tools=["look"])
    assert results(upstream.bodies[-1]) == [f"found {EMAIL}"]

    fork = sotto.post(f"/api/runs/{second.run_id}/fork/", json={"position": 0}).json()
    reaches(fork["id"], "completed")
    assert results(upstream.bodies[-1]) == ["found [email]"]

    Replay.objects.update(expires_at=timezone.now())
    retention.delete_expired()
    masked.chat(history, server_tools=["look"])
    assert results(upstream.bodies[-1]) == []


def test_a_background_response_is_collected_whole_but_not_continued(masked, upstream, worker):
    queued = respond(masked, QUESTION, background=True)
    reaches(Run.objects.get().id, "completed")
    assert QUESTION in str(upstream.bodies[0])
    assert ANSWER in str(retrieve(masked, queued.id).body)
    assert tables_with_the_address() == []
    assert "masked" in str(respond(masked, previous_response_id=queued.id).body["error"])
