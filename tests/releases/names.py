"""Every public name that this version offers, a line each."""

import argparse
import inspect
import re
from pathlib import Path

from django.core.management import get_commands, load_command_class
from django.urls import get_resolver
from drf_spectacular.generators import SchemaGenerator

import sotto_app
from sotto_app.api.openai.handler import PROBES, ROUTES
from tests.support.environment import ROOT

SNAPSHOT = Path(__file__).with_name("names.txt")
DJANGOS_OWN = {"help", "version", "verbosity", "settings", "pythonpath", "traceback"}
DJANGOS_OWN |= {"no_color", "force_color", "skip_checks"}


def public_names():
    return sorted({*_library(), *_routes(), *_commands(), *(f"variable {v}" for v in variables())})


def variables():
    settings = "".join(file.read_text() for file in (ROOT / "sotto_site").glob("*.py"))
    return set(re.findall(r'(?:env\.|tools\.| )[a-z_]+\(\s*"([A-Z_]{6,})"', settings))


def _library():
    for name in sotto_app.__all__:
        value = getattr(sotto_app, name)
        yield from _signature(name, value)
        for member in vars(value) if inspect.isclass(value) else ():
            if not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                yield from _signature(f"{name}.{member}", getattr(value, member))


def _signature(name, value):
    """An argument that can be passed by position keeps its position."""
    yield f"library {name}"
    parameters = inspect.signature(value).parameters.values() if callable(value) else ()
    for place, parameter in enumerate(p for p in parameters if p.name != "self"):
        is_placed = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        yield f"library {name} {place if is_placed else 'by name'}: {parameter.name}"


def _routes():
    yield from (f"route {path}" for path in (*PROBES, "/metrics"))
    yield from (f"route /{route.pattern}" for route in get_resolver(ROUTES).url_patterns)
    schema = SchemaGenerator().get_schema(public=True)
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            yield f"route {path} {method.upper()}"
            queries = (p["name"] for p in operation.get("parameters", ()) if p["in"] == "query")
            yield from (f"route {path} ?{query}" for query in queries)
    for name, shape in schema["components"]["schemas"].items():
        if not name.startswith(("Patched", "Paginated")):
            name = name.removesuffix("Request")
            yield from (f"field {name}.{field}" for field in shape.get("properties", ()))


def _commands():
    for name in (name for name, app in get_commands().items() if app == "sotto_app"):
        yield from _flags(name, load_command_class("sotto_app", name).create_parser("sotto", name))


def _flags(command, parser):
    yield f"command {command}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
        elif action.dest not in DJANGOS_OWN:
            yield from (f"command {command} {flag}" for flag in action.option_strings)
