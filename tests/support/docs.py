"""The manual's examples, and the commands and variables that the manual must list."""

import argparse
import re
import shlex
import subprocess
import sys
from functools import cache
from textwrap import dedent

from django.core import management
from django.core.management import BaseCommand, find_commands, get_commands, load_command_class

from tests.support.environment import ROOT


def example(page, containing):
    """Return the one block of code on a page that contains this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    (block,) = (each for each in blocks if containing in each)
    return dedent(block)


def list_variables():
    """Return the names of the environment variables that the settings read."""
    settings = "".join(file.read_text() for file in (ROOT / "sotto_site").glob("*.py"))
    return set(re.findall(r'\b(?:env|env\.\w+|read_\w+)\(\s*"([A-Z_]{6,})"', settings))


@cache
def list_commands():
    """Return the options of each command, by a name such as "keys create"."""
    standard = BaseCommand().create_parser("sotto", "")._actions
    ignored = {action.dest for action in standard} - {"version"}
    commands = {}

    def add_command(name, parser):
        options = set()
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for subcommand, inner in action.choices.items():
                    add_command(f"{name} {subcommand}", inner)
                return
            is_own = action.dest not in ignored and not isinstance(action, argparse._VersionAction)
            if is_own and action.help != argparse.SUPPRESS:
                options.update(action.option_strings)
        commands[name] = options

    for name, app in get_commands().items():
        # Sotto overrides some of Django's commands, and their options stay Django's.
        if app == "sotto_app" and name not in find_commands(management.__path__[0]):
            add_command(name, load_command_class(app, name).create_parser("sotto", name))
    return commands


def list_examples(markdown, *languages):
    """Return the language and the code of each block that is in one of these languages."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", markdown, re.S)
    return [(language, dedent(code)) for language, code in blocks if language in languages]


def run_example(site, language, code, **variables):
    """Run Python or shell code in a site's folder, and return its output. It must exit with 0."""
    command = [sys.executable, "-c", code]
    if language == "sh":
        functions = f"""
            sotto() {{ {shlex.join(site.command)} "$@"; }}
            curl() {{ command curl --fail-with-body --silent --show-error --noproxy '*' "$@"; }}
        """
        command = ["bash", "-e", "-o", "pipefail", "-c", f"{functions}\n{code}"]
    options = site.build_options({"PYTHONPATH": ROOT} | variables)
    ran = subprocess.run(command, capture_output=True, text=True, timeout=180, **options)
    assert ran.returncode == 0, f"{code}\n{ran.stdout}\n{ran.stderr}"
    return ran.stdout
