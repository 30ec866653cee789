import pytest
from django.db import connection
from django.utils import timezone

from sotto_app.core.errors import Problem
from sotto_app.core.outcome import build_failed_outcome
from sotto_app.models import Run
from sotto_app.models.runs import run_ended
from sotto_app.services.runs import background
from sotto_app.services.traces import storage
from sotto_app.services.traces.reading import load_run
from sotto_app.services.traces.storage import Change
from tests.support.runs import queue


@pytest.fixture
def ended():
    """Each run that `run_ended` has reported, and whether that was inside a transaction."""
    seen = []

    def receive(runs, **_):
        seen.extend((run, connection.in_atomic_block) for run in runs)

    run_ended.connect(receive)
    yield seen
    run_ended.disconnect(receive)


def test_run_ended_is_sent_once_in_the_transaction_however_a_run_ends(sotto, ended, stream):
    answered, cancelled = sotto.chat(stream=stream).run_id, queue(sotto)
    background.cancel(cancelled)
    background.cancel(cancelled)
    assert [(str(run.id), run.status, is_atomic) for run, is_atomic in ended] == [
        (answered, "completed", True),
        (str(cancelled), "cancelled", True),
    ]


def test_receivers_get_no_text_from_a_key_that_keeps_none(sotto, new_client, ended):
    sotto.chat()
    new_client(keep_no_text=True).chat()
    assert ["is four" in repr(run) for run, _ in ended] == [True, False]


def test_runs_that_are_written_together_each_keep_their_own_lease_and_state(sotto):
    ids = [queue(sotto) for _ in range(5)]
    runs = [load_run(row) for row in background.claim(ids)]
    background.cancel(ids[2])
    problem = Problem('A "quoted" 100% \\ fault \0 \ud800 é', 502)
    failed = {"status": "failed", "outcome": build_failed_outcome((), problem)}
    states = [{}, {"epoch": 0}, {}, failed, failed]

    accepted = storage.write(
        [
            Change(run, is_new=False, **{"epoch": 1} | state)
            for run, state in zip(runs, states, strict=True)
        ]
    )

    assert accepted == [True, False, False, True, True]
    rows = list(Run.objects.order_by("id"))
    assert [row.status for row in rows] == ["running", "running", "cancelled", "failed", "failed"]
    assert [row.background for row in rows] == [False, True, True, False, False]
    assert rows[0].lease_expires_at > timezone.now()
    assert (rows[4].lease_expires_at, rows[4].cost) == (None, None)
    assert rows[4].error == 'A "quoted" 100% \\ fault \ufffd \ufffd é'
