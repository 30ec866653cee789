"""Recording the names and the examples that the manual shows to users."""

import re
from functools import cache

from tests.releases.checkout import HERE
from tests.support.docs import list_commands, list_examples, list_variables
from tests.support.environment import ROOT

NAMES = HERE / "names.txt"
DEVELOPERS_PAGES = ("architecture", "extending", "performance")
LANGUAGES = ("python", "sh", "bash", "json", "yaml", "csv", "markdown")
LEFT_OUT = (
    r"make (run|test|bench)|sotto serve|pip install|git clone|docker|benchmarks",
    r"\b(celery|npx|codex|opencode|sqlite3|pg_dump|pg_restore)\b| claude\n|scrape_configs",
    r"\A(cp .*\n|(export )?[A-Z_]+=.*\n)+\Z",  # It only sets variables.
    r"webhooks\.unwrap",
)
EXAMPLES_HEADER = """# The examples that are new or changed in the README and the manual of {}

They are copied unchanged, and run by `test_examples.py`. Left out are those that install, start a
server, only set variables, run another program alone, or measure Sotto. `test_database.py` verifies
a webhook.
"""


def read_pages():
    """Return the text of each page that is written for users, by its name."""
    files = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    return {file.stem: file.read_text() for file in files if file.stem not in DEVELOPERS_PAGES}


def parse_names(text):
    """Return the kind, the subject and the names of each line of names.txt."""
    lines = re.findall(r"^(\w+) (.+):(.*)$", text, re.MULTILINE)
    return [(kind, subject, names.split()) for kind, subject, names in lines]


@cache
def list_routes():
    """Return the methods, parameters and fields of each route, by a path such as /api/keys/{}/."""
    from drf_spectacular.generators import SchemaGenerator  # It needs Django set up.

    schema, routes = SchemaGenerator().get_schema(public=True), {}
    for path, methods in schema["paths"].items():
        names = {*map(str.upper, methods), *_list_fields(methods, schema)}
        routes[re.sub(r"\{\w+\}", "{}", path)] = names
    return routes


def _list_fields(part, schema):
    if isinstance(part, list):
        for item in part:
            yield from _list_fields(item, schema)
    elif isinstance(part, dict):
        if "$ref" in part:
            part = schema["components"]["schemas"][part["$ref"].rpartition("/")[2]]
        if part.get("in") == "query":
            yield f"?{part['name']}"
        yield from part.get("properties", ())
        yield from _list_fields(list(part.values()), schema)


def _list_documented_names():
    """Yield the kind, the subject and the names of what the manual shows as code."""
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", "".join(read_pages().values()), re.DOTALL))
    words = set(re.findall(r"[\w-]+", code))
    for command, options in list_commands().items():
        yield "command", command, options & words
    for path, names in list_routes().items():
        if re.search(re.escape(path).replace(r"\{\}", r"[^/\s]+"), code):
            yield "route", path, {n for n in names if n.isupper() or n.removeprefix("?") in words}
    yield "variables", "others", list_variables() & words


def record_names(version):
    """End names.txt with the commands, routes and variables that this version adds."""
    heading = f"\n# Added in {version}\n"
    earlier = NAMES.read_text().partition(heading)[0]
    known = {}
    for kind, subject, names in parse_names(earlier):
        if kind == "variables":
            subject = "others"
        known.setdefault((kind, subject), set()).update(names)
    added = ""
    for kind, subject, names in sorted(_list_documented_names()):
        new = sorted(names - known.get((kind, subject), set()))
        if new or (kind, subject) not in known:
            added += " ".join([kind, f"{subject}:", *new]) + "\n"
    NAMES.write_text(earlier + heading + added)


def record_examples(version):
    """Copy each example that no earlier release has into this version's examples.md."""
    file = HERE / version / "examples.md"
    earlier = "".join(each.read_text() for each in HERE.glob("*/examples.md") if each != file)
    known, text = list_examples(earlier, *LANGUAGES), EXAMPLES_HEADER.format(version)
    for name, page in read_pages().items():
        blocks = [
            f"\n```{language}\n{code}```\n"
            for language, code in list_examples(page, *LANGUAGES)
            if (language, code) not in known and not re.search("|".join(LEFT_OUT), code)
        ]
        if blocks:
            text += f"\n## {name}\n{''.join(blocks)}"
    file.write_text(text)
