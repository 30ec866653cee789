"""The product's settings, in a scratch folder and without the developer's own `.env`.

Set TEST_DATABASE_URL and TEST_REDIS_URL to run the suite on PostgreSQL and Redis.
"""

import atexit
import os
import shutil
import tempfile

from tests.support.environment import clean_environment

_scratch = tempfile.mkdtemp(prefix="sotto-tests-")
atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
# Each of pytest-xdist's processes gets a Redis database of its own.
_redis, _worker = os.environ.get("TEST_REDIS_URL", ""), os.environ.get("PYTEST_XDIST_WORKER", "gw0")
_environment = clean_environment(
    SOTTO_DATA_DIR=_scratch,
    DATABASE_URL=os.environ.get("TEST_DATABASE_URL", ""),
    REDIS_URL=_redis and f"{_redis.rpartition('/')[0]}/{int(_worker[2:]) % 16}",
)
os.environ.clear()
os.environ.update(_environment)

from sotto_site.settings import *  # noqa: E402, F403
from sotto_site.settings import DATABASES  # noqa: E402

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    # A file, since the server's threads each open the database.
    DATABASES["default"]["TEST"] = {"NAME": f"{_scratch}/test.sqlite3"}
