"""A tool's parameter schema: checking the schema itself, and arguments against it."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json
from sotto_app.tools.tool import ToolError

if TYPE_CHECKING:
    from jsonschema import FormatChecker, ValidationError
    from jsonschema.protocols import Validator
    from referencing import Resource

MAX_PROBLEMS = 5


def check_parameters(schema: object) -> None:
    """Raise ValueError, with a message for its author, unless `schema` can describe a tool."""
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError('Parameters must be a JSON Schema with "type": "object".')
    check_schema(schema)


def check_schema(schema: Json) -> None:
    """Raise ValueError unless `schema` is valid and refers to nothing outside itself."""
    from jsonschema import SchemaError
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError('"$schema" must be the address of a JSON Schema draft, or be left out.')
    try:
        json.dumps(schema, allow_nan=False)
        validator: Any = build_validator(schema)
        validator.check_schema(schema, format_checker=_build_format_checker())
    except ValueError:
        raise ValueError("JSON has no NaN or Infinity. Take them out of the schema.") from None
    except SchemaError as error:
        raise ValueError(f"Not a valid JSON Schema: {error.json_path}: {error.message}") from None
    except RecursionError:
        raise ValueError("The schema is nested too deeply.") from None
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, Registry().resolver_with_root(root))


def validate_arguments(arguments: Json, schema: Json) -> Json:
    """Return the arguments if they fit the schema, and raise ToolError otherwise.

    A null that the schema refuses for an optional argument means "not given", and is dropped.
    """
    validator = build_validator(schema)
    if None in arguments.values():
        refused = {error.path[0] for error in validator.iter_errors(arguments) if error.path}
        optional = refused.difference(schema.get("required", ()))
        arguments = {k: v for k, v in arguments.items() if v is not None or k not in optional}
    errors = islice(validator.iter_errors(arguments), MAX_PROBLEMS)
    problems = [_describe_validation_error(error) for error in errors]
    if problems:
        raise ToolError(f"Invalid arguments, so the tool was not called: {'; '.join(problems)}")
    return arguments


def build_validator(schema: Json) -> "Validator":
    """Return a validator that fetches nothing, and also understands ECMAScript patterns."""
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    draft = validator_for(schema, default=Draft202012Validator)
    # At a `$ref` to the root, `$schema` would bring back the draft's own validator.
    bare = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    # Without a registry of its own, jsonschema downloads whatever a `$ref` names.
    return _extend_draft(draft)(bare, registry=Registry())


@cache
def _extend_draft(draft: Any) -> Any:
    from jsonschema.validators import extend

    keywords: dict[str, Any] = {"pattern": _check_pattern}
    for name in ("patternProperties", "additionalProperties", "unevaluatedProperties"):
        if name in draft.VALIDATORS:
            keywords[name] = partial(_check_properties, name, draft.VALIDATORS[name])
    return extend(draft, keywords)


@cache
def _build_format_checker() -> "FormatChecker":
    from jsonschema import FormatChecker

    checker = FormatChecker(formats=())
    checker.checks("regex", ValueError)(
        lambda text: not isinstance(text, str) or bool(compile_pattern(text))
    )
    return checker


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return a function that searches text for a pattern, or raise ValueError.

    JSON Schema means ECMAScript, but a Python server's `\\w` means any letter, so `re` goes first.
    """
    from regress import Regex, RegressError

    with suppress(re.error, OverflowError):
        return re.compile(pattern).search
    for flags in ("u", ""):
        with suppress(RegressError, UnicodeError):
            return partial(_search_ecmascript, Regex(pattern, flags))
    raise ValueError(f"{pattern!r} is not a regular expression")


def _search_ecmascript(regex: Any, text: str) -> object:
    return regex.find(make_storable(text))  # regress takes no half of a surrogate pair.


def _check_pattern(
    validator: Any, pattern: str, value: object, schema: Json
) -> Iterator["ValidationError"]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not compile_pattern(pattern)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _check_properties(
    keyword: str, check: Any, validator: Any, _: object, value: object, schema: Json
) -> Iterator["ValidationError"]:
    """Apply a keyword that would search with `re`, after turning each pattern into exact names."""
    if isinstance(value, dict) and "patternProperties" in schema:
        exact = {
            rf"\A{re.escape(name)}\Z(?#{number})": subschema
            for number, (pattern, subschema) in enumerate(schema["patternProperties"].items())
            for name in value
            if compile_pattern(pattern)(name)
        }
        schema = schema | {"patternProperties": exact}
    yield from check(validator, schema[keyword], value, schema)


def _check_references(resource: "Resource[Any]", resolver: Any) -> None:
    """Raise ValueError if a `$ref` at any depth points outside of the schema."""
    from referencing.exceptions import Unresolvable

    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and (target := resource.contents.get(keyword)):
            try:
                resolver.lookup(target)
            except Unresolvable:
                raise ValueError(
                    f"{keyword} {target!r} is not in this schema. Sotto fetches no schemas: "
                    'copy the definition into "$defs".'
                ) from None
    for child in resource.subresources():
        _check_references(child, resolver.in_subresource(child))


def _describe_validation_error(error: "ValidationError") -> str:
    message = error.message
    if len(message) > 400:  # It starts with the whole value, and ends with what is wrong.
        message = f"{message[:100]} ... {message[-300:]}"
    if error.path:
        return f"{error.json_path.removeprefix('$.')}: {message}"
    return message
