"""A tool's parameter schema: checking the schema itself, and arguments against it."""

import json
from itertools import islice
from typing import TYPE_CHECKING, Any

from sotto_app.core.messages import Json
from sotto_app.tools.tool import ToolError

if TYPE_CHECKING:
    from jsonschema import ValidationError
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
        _validator(schema).check_schema(schema)
    except ValueError:
        raise ValueError("JSON has no NaN or Infinity. Take them out of the schema.") from None
    except SchemaError as error:
        raise ValueError(f"Not a valid JSON Schema: {error.json_path}: {error.message}") from None
    except RecursionError:
        raise ValueError("The schema is nested too deeply.") from None
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, Registry().resolver_with_root(root))


def checked_arguments(arguments: Json, schema: Json) -> Json:
    """The arguments if they fit the schema, less any null that stands for "not given"."""
    validator = _validator(schema)
    if None in arguments.values():
        refused = {error.path[0] for error in validator.iter_errors(arguments) if error.path}
        optional = refused.difference(schema.get("required", ()))
        arguments = {k: v for k, v in arguments.items() if v is not None or k not in optional}
    problems = [_describe(e) for e in islice(validator.iter_errors(arguments), MAX_PROBLEMS)]
    if problems:
        raise ToolError(f"Invalid arguments, so the tool was not called: {'; '.join(problems)}")
    return arguments


def _validator(schema: Json) -> "Validator":
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    # Without a registry of its own, jsonschema downloads whatever a `$ref` names.
    return validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())


def _check_references(resource: "Resource[Any]", resolver: Any) -> None:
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


def _describe(error: "ValidationError") -> str:
    message = error.message
    if len(message) > 400:  # It starts with the whole value, and ends with what is wrong.
        message = f"{message[:100]} ... {message[-300:]}"
    return f"{error.json_path.removeprefix('$.')}: {message}" if error.path else message
