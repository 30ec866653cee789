"""A program that holds an answer to a pattern or a JSON schema, and prints what does not fit.

Either can take for ever, a schema through its own patterns and references, and a thread cannot be
stopped. So this runs as a process, which the kernel ends even if its parent has died meanwhile.
"""

import json
import re
import signal
import sys


def pattern_misfit(pattern: str, answer: str) -> str:
    return "" if re.search(pattern, answer) else "The pattern is not found in the answer."


def schema_misfit(schema_text: str, answer: str) -> str:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    fenced = re.fullmatch(r"```(?:json)?(.*)```", answer, re.DOTALL | re.IGNORECASE)
    try:
        value = json.loads(fenced[1] if fenced else answer, parse_constant=int)  # refuses NaN
    except (ValueError, RecursionError):
        return "The answer is not JSON."
    schema = json.loads(schema_text)
    # Without a registry of its own, jsonschema downloads whatever a `$ref` names.
    validator = validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())
    error = next(validator.iter_errors(value), None)
    return f"{error.json_path}: {error.message[-300:]}" if error else ""


if __name__ == "__main__":
    kind, expected, given, cpu_seconds = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    json.dump((pattern_misfit if kind == "pattern" else schema_misfit)(expected, given), sys.stdout)
