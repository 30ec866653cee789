"""Checking all that an installation depends on."""

import shutil
from collections.abc import Iterator

from django.conf import settings
from django.core.management import call_command
from django.db import Error, connection
from django.db.migrations.executor import MigrationExecutor

from sotto_app.services.checks.findings import Finding
from sotto_app.services.checks.upstreams import check_upstreams
from sotto_app.services.runs.queue import broker_problem
from sotto_app.services.skills.trials import matcher_status
from sotto_app.services.tools.health import check_tools
from sotto_app.services.workers import health

LEAST_FREE_MB = 200
LONGEST_QUEUE_SECONDS = 300
MATCHER_SECONDS = 60


def check_installation() -> Iterator[Finding]:
    """Each finding as soon as it is known. Most need the database."""
    yield (database := check_database())
    yield _disk()
    yield _broker()
    if database.level != "fault":
        yield _workers()
        yield from check_upstreams()
        yield from _tools()
        yield _matcher()


def check_database() -> Finding:
    """An empty database is set up, as by any command. One with data is never migrated here."""
    try:
        executor = MigrationExecutor(connection)
        if not executor.loader.applied_migrations:
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        elif executor.migration_plan(executor.loader.graph.leaf_nodes()):
            detail = "Its tables are those of an earlier version."
            return Finding("fault", "Database", detail, "Back it up, and run `sotto migrate`.")
    except Error as error:
        fix = "Start the server, and check DATABASE_URL's host, name and password."
        if connection.vendor == "sqlite":
            fix = f"Check that {connection.settings_dict['NAME']} is writable, or restore a backup."
        return Finding("fault", "Database", str(error).partition("\n")[0], fix)
    return Finding("ok", "Database", f"{connection.display_name} answers, and is up to date.")


def _disk() -> Finding:
    free = shutil.disk_usage(settings.SOTTO_DATA_DIR).free // 2**20
    detail = f"{free:,} MB are free in {settings.SOTTO_DATA_DIR}."
    if free >= LEAST_FREE_MB:
        return Finding("ok", "Disk", detail)
    return Finding("warning", "Disk", detail, "Free some space; `sotto runs prune` may help.")


def _broker() -> Finding:
    if problem := broker_problem():
        fix = "Start Redis, or correct REDIS_URL." if settings.REDIS_URL else "Make it writable."
        return Finding("fault", "Broker", problem, fix)
    kind = "Redis answers." if settings.REDIS_URL else "Files in SOTTO_DATA_DIR, for one machine."
    return Finding("ok", "Broker", kind)


def _workers() -> Finding:
    status = health.status()
    start = "Run `sotto worker`, or `sotto serve` without --no-worker."
    if not status.workers and status.queued:
        return Finding("fault", "Workers", f"None is running. Runs queued: {status.queued}.", start)
    if not status.workers:
        return Finding("warning", "Workers", "None is running: background runs would wait.", start)
    detail = f"{status.workers} alive, with {status.running} running and {status.queued} queued."
    if status.longest_wait_seconds > LONGEST_QUEUE_SECONDS:
        return Finding("warning", "Workers", detail, "Start more with `sotto worker`.")
    return Finding("ok", "Workers", detail)


def _tools() -> list[Finding]:
    fix = "Start its server or correct its settings. Or turn it off in the admin."
    findings = [
        Finding("ok", check.subject, check.detail)
        if check.ok
        else Finding("fault", check.subject, check.detail, fix)
        for check in check_tools()
    ]
    return findings or [Finding("ok", "Tools", "No server-side tool is set up.")]


def _matcher() -> Finding:
    status = matcher_status(MATCHER_SECONDS)
    if status.is_degraded:
        fix = "Let this machine fetch the model, or set SOTTO_EMBEDDING_MODEL to a folder or `off`."
        return Finding("warning", "Matcher", status.message, fix)
    return Finding("ok", "Matcher", status.message)
