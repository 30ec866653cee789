"""Record what the tests in this folder compare with.

python -m tests.releases.record wire [SCENARIO...]   # the bytes that this working tree sends
python -m tests.releases.record release              # its names, examples and databases
"""

import argparse
import difflib
import gzip
import json
import os
import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import django

from sotto_app import __version__
from tests.releases import database, manual
from tests.releases.checkout import HERE, Checkout
from tests.releases.database_contents import Contents
from tests.releases.wire import read_recording, serve_scenarios, write_recording
from tests.releases.wire_scenarios import SCENARIOS
from tests.support.client import Client
from tests.support.databases import Postgres
from tests.support.upstream import Upstream


def record_wire(checkout, folder, names):
    """Record the named scenarios, or all of them, and print what has changed."""
    recorded = read_recording()
    transcripts = {name: recorded[name] for name in SCENARIOS if name in recorded}
    with serve_scenarios(checkout, folder) as play:
        for name in names or SCENARIOS:
            transcripts[name] = play(SCENARIOS[name])
            before, after = recorded.get(name, "").split("\n"), transcripts[name].split("\n")
            for line in difflib.unified_diff(before, after, name, name, n=1, lineterm=""):
                print(line)
    write_recording(transcripts)


def record_release(folder):
    """Record this working tree as the release whose version it has."""
    os.environ.update(DJANGO_SETTINGS_MODULE="sotto_site.settings", SOTTO_DATA_DIR=str(folder))
    django.setup()
    (HERE / __version__).mkdir(exist_ok=True)
    manual.record_names(__version__)
    manual.record_examples(__version__)
    record_database(folder)
    with closing(Postgres()) as postgres:
        record_database(folder, postgres)


def record_database(folder, postgres=None):
    """Fill a database and save it. Then save what the release says when it serves that copy."""
    version, upstream = __version__, Upstream()
    vendor = "postgresql" if postgres else "sqlite"

    def save(extension, data):
        (HERE / version / f"{vendor}.{extension}.gz").write_bytes(gzip.compress(data, mtime=0))

    def make_site(name):
        (folder / vendor / name).mkdir(parents=True)
        return closing(database.make_site(folder / vendor / name, upstream))

    with make_site("filled") as site:
        if postgres:
            site.variables["DATABASE_URL"] = postgres.new_database()
        contents = Contents(site, upstream)
        known = contents.fill()
    empty = database.list_empty_tables(site)
    assert not empty, f"Add a row to these tables in database_contents.py: {empty}"
    origins = (upstream.origin, contents.mcp_origin)
    if postgres:
        save("sql", dump_postgres(postgres, site.variables["DATABASE_URL"], origins))
    else:
        save("db", dump_sqlite(site.folder, origins))

    with make_site("served") as site:
        database.load_database(version, site, upstream.origin, postgres)
        server = database.serve_recovered(site)
        clients = {name: Client(server.url, key["key"]) for name, key in known["keys"].items()}
        clients["admin"] = server.client
        known["counters"] = database.read_counters(server.client)
        for request in known["requests"]:
            request["reply"] = database.read_reply(clients, request)
        known["exports"] = {name: database.export_runs(site, name) for name in ("jsonl", "chat")}
    save("json", json.dumps(known).replace(upstream.origin, database.ORIGIN).encode())
    upstream.stop()


def dump_postgres(postgres, url, origins):
    command = [postgres.bin / "pg_dump", "--no-owner", "--inserts", url]
    dump = subprocess.run(command, check=True, capture_output=True).stdout.decode()
    for origin in origins:
        dump = dump.replace(origin, database.ORIGIN)
    return re.sub(r"^\\(un)?restrict .*$", "", dump, flags=re.M).encode()  # Only psql reads these.


def dump_sqlite(folder, origins):
    with closing(sqlite3.connect(folder / "data/sotto.sqlite3")) as connection:
        for origin in origins:
            database.replace_in_sqlite(connection, origin, database.ORIGIN)
        connection.execute("VACUUM INTO ?", [str(folder / "copy")])
    return (folder / "copy").read_bytes()


def main():
    parser = argparse.ArgumentParser(description="Record what the release tests compare with.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("wire").add_argument("scenarios", nargs="*")
    commands.add_parser("release")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if arguments.command == "wire":
            record_wire(Checkout(), Path(scratch), arguments.scenarios)
        else:
            record_release(Path(scratch))


if __name__ == "__main__":
    main()
