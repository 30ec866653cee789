"""Every name in names.txt still exists."""

import inspect
from pkgutil import resolve_name

import pytest

from tests.releases.manual import NAMES, list_routes, parse_names
from tests.support.docs import list_commands, list_variables

LINES = parse_names(NAMES.read_text())


def for_each(kind):
    cases = [pytest.param(s, names, id=s) for k, s, names in LINES if k == kind]
    assert cases
    return pytest.mark.parametrize(("subject", "names"), cases)


@for_each("call")
def test_a_call_takes_its_arguments(subject, names):
    parameters = inspect.signature(resolve_name(subject)).parameters
    placed = [n for n, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD and n != "self"]
    count = [*names, "*"].index("*")
    assert placed[:count] == names[:count]
    assert set(names[count + 1 :]) <= set(parameters)


@for_each("import")
def test_a_module_has_its_names(subject, names):
    assert [name for name in names if not hasattr(resolve_name(subject), name)] == []


@for_each("command")
def test_a_command_has_its_options(subject, names):
    assert set(names) <= list_commands()[subject]


@for_each("route")
def test_a_route_has_its_methods_and_fields(subject, names):
    assert set(names) <= list_routes()[subject]


@for_each("variables")
def test_the_settings_read_their_variables(subject, names):
    assert set(names) <= list_variables()


@for_each("celery")
def test_the_default_queue_keeps_its_name(subject, names):
    assert [resolve_name("sotto_site.celery:app").conf.task_default_queue] == names
