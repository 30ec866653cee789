"""Filling a database with made-up runs, for benchmarks.

    python -m benchmarks.seeding 100000    # into DATABASE_URL, or SQLite in SOTTO_DATA_DIR

Rows are written in bulk, and then indexed by Sotto's own indexer.
"""

import os
import random
import sys
from collections import defaultdict
from datetime import timedelta
from itertools import accumulate
from uuid import UUID

BATCH = 5000
DAYS = 30
SESSION_RUNS = 4  # Half of the runs are in sessions of this length.
RARE_RUNS = 60  # Every database has about this many rare runs, so their page is full at any size.
MODELS = ("gpt-5-mini", "llama3.1", "qwen3", "claude-haiku")
SKILLS = ("support-reply", "sql-queries", "code-review", "debugging")
TOOLS = ("find_order", "search_docs")

_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aiou"]
WORDS = [a + b + c for a in _SYLLABLES for b in _SYLLABLES for c in _SYLLABLES[:10]]
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def seed_runs(count, key_id=None, indexed=True):
    """Add `count` finished runs of the last 30 days, each with a request, thinking and an answer.

    Their words follow Zipf's law over `WORDS`. A rare run holds the word "quokka", and has the
    model, skill, tool, end user and metadata `plan` "rare", a score of 1, 500 s, a cost of $5
    and an answer that was cut off.
    """
    from django.db import connection, transaction
    from django.utils import timezone

    from sotto_app.models import Run
    from sotto_app.services.review import indexing

    chance, now = random.Random(count), timezone.now()
    setups, every = _store_setups(), max(1, count // RARE_RUNS)
    for start in range(0, count, BATCH):
        rows = defaultdict(list)
        for number in range(start, min(start + BATCH, count)):
            moment = now - timedelta(days=DAYS) * (1 - number / count)
            _add_run(rows, chance, moment, number % every == 0, key_id, setups)
            group = number // SESSION_RUNS
            rows[Run][-1]["named_session"] = f"session-{group}" if group % 2 else ""
        with transaction.atomic():
            for model, made in rows.items():
                _write(model, made)
        if connection.vendor == "postgresql" and start == 0:
            _analyse()
        if indexed:
            indexing.catch_up(float("inf"), BATCH)
    if connection.vendor == "postgresql":
        _analyse()


def _analyse():
    """Do what autovacuum would have done, had the runs come in over a month."""
    from django.db import connection

    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")


def _store_setups():
    """Return, by skill, a stored set-up's id and the JSON of a run's own part of the plan."""
    from sotto_app.core import codec
    from sotto_app.core.plan import Plan, Profile, SkillChoice, SkillUse, Target
    from sotto_app.models import Setup
    from sotto_app.services.traces import serialization

    setups = {}
    for skill in ("", "rare", *SKILLS):
        fired = (SkillUse(skill, "Be helpful.", "Named in the request.", 1),) if skill else ()
        targets = (Target("default", "seeded", Profile()),)
        plan = Plan("seeded", targets, [], skills=SkillChoice(fired))
        shared = codec.dumps(serialization.write_shared_plan(plan))
        Setup.objects.get_or_create(
            id=serialization.digest(shared), defaults={"body": codec.loads(shared)}
        )
        setups[skill] = (
            serialization.digest(shared),
            codec.dumps(serialization.write_own_plan(plan)).decode(),
        )
    return setups


def _add_run(rows, chance, moment, is_rare, key_id, setups):
    from sotto_app import models
    from sotto_app.core import codec
    from sotto_app.core.steps import AnswerStep, ModelCallStep, ThinkingStep, ToolCallStep, Usage
    from sotto_app.services.traces.storage import build_step_row

    def pick(names):
        return "rare" if is_rare else chance.choice(names)

    def text(words):
        return " ".join(chance.choices(WORDS, cum_weights=_ZIPF, k=words))

    id = UUID(int=int(moment.timestamp() * 1000) << 80 | chance.getrandbits(80))
    asked, plan = text(12) + (" quokka" if is_rare else ""), pick(("free", "pro"))
    skill, tool = pick(("", "", *SKILLS)), pick(("",) * 8 + TOOLS)
    seconds = 500 if is_rare else round(chance.lognormvariate(0.5, 0.6), 3)
    usage = [chance.randrange(200, 900), 60, 25, 0]
    called = {"purpose": "reply", "upstream": "default", "model": "seeded", "usage": Usage(*usage)}
    called |= {"seconds": seconds, "produced": 2, "provider": "generic"}
    called["finish"] = "length" if is_rare else "stop"
    last = ToolCallStep(text="{}", name=tool, call_id="call") if tool else AnswerStep(text=text(25))
    steps = [ModelCallStep(started=0, **called), ThinkingStep(text=text(20)), last]
    body = codec.dumps({"role": "user", "content": asked}).decode()
    rows[models.StoredMessage].append({"id": id.hex, "body": body})
    rows[models.Run].append(
        {
            **{"id": id, "conversation": id, "created_at": moment, "key_id": key_id},
            **{"origin": "chat", "strategy": "prompted", "summary": asked, "model": pick(MODELS)},
            "status": "failed" if chance.random() < 0.06 else "completed",
            "end_user": "rare" if is_rare else f"user-{chance.randrange(500)}",
            "metadata": f'{{"plan": "{plan}"}}',
            **{"last_message_id": id.hex, "setup_id": setups[skill][0], "plan": setups[skill][1]},
            **{"prompt_tokens": usage[0], "completion_tokens": 60, "reasoning_tokens": 25},
            **{"duration_ms": round(seconds * 1000), "cost": 5 if is_rare else usage[0] / 10**6},
        }
    )
    run = models.Run(id=id)
    rows[models.StoredStep] += [build_step_row(run, at, step) for at, step in enumerate(steps)]
    rows[models.RunLabel].append(
        {"run_id": id, "digest": models.RunLabel.compute_digest("plan", plan)}
    )
    rows[models.UnindexedRun].append({"run_id": id})
    if skill:
        rows[models.RunSkill].append({"run_id": id, "name": skill, "version": 1})
    if is_rare or chance.random() < 0.02:
        score = 1 if is_rare else chance.choice((3, 4, 5))
        feedback = {"source": "application", "score": score, "updated_at": moment}
        rows[models.Rating].append({"run_id": id, **feedback})


def _write(model, rows):
    from django.db import connection, models

    from sotto_app.services.platform.database import insert_rows

    if connection.vendor != "postgresql":
        insert_rows(model, rows)
        return
    fields = [f for f in model._meta.concrete_fields if not isinstance(f, models.AutoField)]
    defaults = {f.column: f.get_db_prep_save(f.get_default(), connection) for f in fields}
    columns = ",".join(map(connection.ops.quote_name, defaults))
    statement = f"COPY {model._meta.db_table} ({columns}) FROM STDIN"
    with connection.cursor() as cursor, cursor.copy(statement) as copy:
        for row in rows:
            copy.write_row(list((defaults | row).values()))


def set_up():
    import django
    from django.core.management import call_command

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "sotto_site.settings")
    django.setup()
    call_command("migrate", verbosity=0, skip_checks=True)


if __name__ == "__main__":
    set_up()
    seed_runs(int(sys.argv[1]))
