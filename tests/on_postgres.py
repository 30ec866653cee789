"""Run pytest, with these arguments, on a PostgreSQL and a Redis that are started for the run.

Tests that do not use the test database are left out, since they would run exactly as on SQLite.
So are those that drive a browser.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.databases import Postgres, Redis

with ExitStack() as stack:
    postgres = Postgres()
    stack.callback(postgres.close)
    redis = Redis(Path(stack.enter_context(TemporaryDirectory())))
    stack.callback(redis.stop)
    servers = {"TEST_DATABASE_URL": postgres.new_database(), "TEST_REDIS_URL": redis.url}
    chosen = ["-m", "database and not (shared or installs)"]
    command = [sys.executable, "-m", "pytest", *chosen, *sys.argv[1:]]
    sys.exit(subprocess.call(command, env=os.environ | servers))
