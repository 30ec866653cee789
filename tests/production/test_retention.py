import threading
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.models import F

from sotto_app.models import (
    Case,
    Evaluation,
    Rating,
    Run,
    Setup,
    StoredMessage,
    StoredStep,
    TestSet,
)
from sotto_app.services.evaluations.cases import save_run
from sotto_app.services.evaluations.trials import Design, combine_variants, start_evaluation
from sotto_app.services.operations import retention
from sotto_app.services.review import indexing
from sotto_app.services.traces import serialization
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.runs import queue
from tests.support.upstream import Say


def age(days, **which):
    Run.objects.filter(**which).update(created_at=F("created_at") - timedelta(days=days))


def prune(*arguments):
    call_command("runs", "prune", *arguments, stdout=(output := StringIO()))
    return output.getvalue().strip()


def stored():
    return {str(id) for id in Run.objects.values_list("id", flat=True)}


def test_pruning_keeps_recent_rated_unfinished_and_test_case_runs(sotto, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    recent, rated, case, *_ = (sotto.chat(f"Question {n}").run_id for n in range(8))
    waiting = queue(sotto)
    Rating.objects.create(run_id=rated, score=4)
    Case.objects.create(test_set=TestSet.objects.create(name="sums"), source_run_id=case)
    age(40)
    age(-20, id=recent)
    assert prune("--days", "30", "--dry-run") == "Would delete 5 runs."
    assert prune("--days", "30") == "Deleted 5 runs."
    assert stored() == {recent, rated, case, str(waiting)}


def test_a_message_goes_only_when_no_run_reaches_it(sotto):
    first = sotto.chat("One")
    history = [user("One"), first.message, user("Two")]
    second = sotto.chat(history).run_id
    age(40, id=first.run_id)
    prune("--days", "30")
    assert serialization.load_messages(Run.objects.get(id=second)) == history
    prune("--days", "0")
    assert [model.objects.count() for model in (StoredMessage, Setup, StoredStep)] == [0, 0, 0]


def test_a_pruned_run_leaves_no_word_in_the_search_index(sotto):
    sotto.chat("Tell me of the quagga")
    indexing.catch_up()
    query = {
        "sqlite": "SELECT count(*) FROM sotto_app_search('quagga')",
        "postgresql": "SELECT count(*) FROM sotto_app_searchentry WHERE stems ~ 'quagga'",
    }[connection.vendor]
    with connection.cursor() as cursor:
        assert cursor.execute(query).fetchone() == (1,)
        prune("--days", "0")
        assert cursor.execute(query).fetchone() == (0,)


def test_pruning_costs_no_request_that_reuses_the_messages_being_deleted(sotto):
    history, done = [user("One"), {"role": "assistant", "content": "Yes"}, user("Two")], []

    def keep_pruning():
        while len(done) < 40:
            retention.delete_runs(retention.find_expired_runs(0))
        connection.close()

    pruner = threading.Thread(target=keep_pruning)
    pruner.start()
    done.extend(sotto.chat(history).status for _ in range(40))
    pruner.join()
    assert set(done) == {200}


def test_the_setting_prunes_without_a_command(sotto, settings):
    sotto.chat()
    age(40)
    retention.delete_expired()
    assert stored()
    settings.SOTTO_RETENTION_DAYS = 30
    retention.delete_expired()
    assert not stored()


@pytest.mark.parametrize("arguments", [(), ("--days", "-1"), ("--days", "nan")])
def test_pruning_needs_to_be_told_which_runs(arguments):
    with pytest.raises(CommandError, match="Say which runs"):
        prune(*arguments)


def test_an_end_users_runs_all_go_rated_or_unfinished(sotto):
    Rating.objects.create(run_id=sotto.chat(user="ann").run_id, score=1)
    queue(sotto, end_user="ann")
    others = {sotto.chat(user="anna").run_id, sotto.chat().run_id}
    assert prune("--end-user", "") == "Deleted 0 runs."
    assert prune("--end-user", "ann") == "Deleted 2 runs."
    assert stored() == others
    assert StoredMessage.objects.count() == 2


def test_an_ordinary_key_forgets_only_its_own_runs(sotto, new_client):
    mine, theirs = new_client(), new_client()
    mine.chat(user="ann")
    left = theirs.chat(user="ann").run_id
    assert mine.post("/api/runs/forget/", json={"end_user": "ann"}).json() == {"deleted": 1}
    assert stored() == {left}
    assert sotto.post("/api/runs/forget/", json={"end_user": "ann"}).json() == {"deleted": 1}


def test_erasing_an_end_user_takes_their_text_from_forks_cases_and_evaluations(
    sotto, new_client, upstream, worker, admin_client
):
    upstream.script = lambda body: Say(f"PASS, says a judge, of {body['messages']}")
    shop = new_client()
    ann, bob = shop.chat("A quagga", user="ann").run_id, shop.chat("An okapi", user="bob").run_id
    sotto.post(f"/api/runs/{ann}/fork/", json={"position": 0}).raise_for_status()
    cases = [save_run(Run.objects.get(id=each)) for each in (ann, bob)]
    evaluation = start_evaluation(Design("saved", cases, combine_variants(["scripted"])))
    eventually(lambda: Evaluation.objects.filter(status="completed").exists())
    assert shop.post("/api/runs/forget/", json={"end_user": "ann"}).json() == {"deleted": 1}
    call_command(
        "dumpdata", "sotto_app", exclude=["sotto_app.searchentry"], stdout=(dump := StringIO())
    )
    assert "quagga" not in dump.getvalue()
    assert (Run.objects.count(), Case.objects.count()) == (3, 1)
    assert (
        admin_client.get(f"/admin/sotto_app/evaluation/{evaluation.pk}/change/").status_code == 200
    )


@pytest.mark.parametrize("names", [("x" * 300 + "ann", "x" * 300 + "bob"), ("a\0", "a\ud800")])
def test_end_users_whose_names_cannot_be_stored_whole_stay_apart(sotto, names):
    erased, kept = (sotto.chat(user=name).run_id for name in names)
    assert Run.objects.get(id=erased).end_user != Run.objects.get(id=kept).end_user
    assert prune("--end-user", names[0]) == "Deleted 1 run."
    assert stored() == {kept}
