"""The code that a recording or a test runs: this working tree, or a checkout of a release."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.environment import ROOT, clean_environment
from tests.support.servers import Site

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Checkout:
    root: Path = ROOT

    def make_site(self, folder, **variables):
        """Return an installation in `folder` that starts with no skills."""
        (folder / "skills").mkdir(exist_ok=True)
        site = Site(folder)
        site.command = [sys.executable, str(self.root / "manage.py")]
        site.variables |= {"PYTHONPATH": self.root, **variables}
        return site

    def run_python(self, folder, *arguments, **variables):
        """Run Python with this checkout on its path, and return what it printed."""
        ran = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=clean_environment(PYTHONPATH=self.root, **variables),
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout
