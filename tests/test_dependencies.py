"""pyproject.toml declares the packages that the source imports, and no others."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from sotto_app.services.tools.scripts import PACKAGES
from tests.support.environment import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OWN = ("sotto_app", "sotto_site")
USED_WITHOUT_IMPORT = {
    "httptools",  # uvicorn's fast HTTP parser, which it uses if installed
    "requests",  # Authlib's client for Django needs it, and does not declare it
    "servestatic",  # named in MIDDLEWARE
    *PACKAGES,  # for skills' scripts
}


def normalize(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def find_imported_modules():
    for file in (file for package in OWN for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_packages_are_the_imported_ones():
    installed = packages_distributions() | {"google": ["protobuf"]}  # Others share that namespace.
    modules = set(find_imported_modules()) - sys.stdlib_module_names - set(OWN)
    declared = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["litellm"]
    imported = set()
    for module in modules:  # Several packages may share one namespace.
        providers = set(map(normalize, installed.get(module, [module])))
        imported |= providers & set(map(normalize, declared)) or providers
    assert set(map(normalize, declared)) == imported | USED_WITHOUT_IMPORT


def test_the_lock_pins_every_dependency_and_names_no_registry():
    lock = (ROOT / "requirements.txt").read_text()
    pinned = {normalize(line) for line in lock.splitlines() if "==" in line}
    assert set(map(normalize, PROJECT["dependencies"])) <= pinned
    assert "://" not in lock
