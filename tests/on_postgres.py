"""Run pytest, with these arguments, on a PostgreSQL and a Redis that are started for the run.

Tests that do not use the test database are left out, since they would run exactly as on SQLite.
So are those that drive a browser, those about the formats of providers and clients, and the slow
walk of each group through every page, since permissions do not depend on the database.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.databases import Postgres, Redis

FORMAT_TESTS = (
    "tests/core",
    "tests/api/v1/responses/test_output.py",
    "tests/api/v1/test_dialect_matrix.py",
    "tests/api/v1/test_profiles.py",
    "tests/api/v1/test_providers.py",
    "tests/api/v1/test_thinking.py",
    "tests/api/v1/test_upstream_replies.py",
)
GROUP_WALK = "tests/production/test_access.py::test_each_group_opens_only_its_pages"

with ExitStack() as stack:
    postgres = Postgres()
    stack.callback(postgres.close)
    redis = Redis(Path(stack.enter_context(TemporaryDirectory())))
    stack.callback(redis.stop)
    servers = {"TEST_DATABASE_URL": postgres.new_database(), "TEST_REDIS_URL": redis.url}
    chosen = ["-m", "database and not (shared or installs)", "--deselect", GROUP_WALK]
    chosen += [f"--ignore={path}" for path in FORMAT_TESTS]
    command = [sys.executable, "-m", "pytest", *chosen, *sys.argv[1:]]
    sys.exit(subprocess.call(command, env=os.environ | servers))
