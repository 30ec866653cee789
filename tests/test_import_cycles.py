import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("sotto_app", "sotto_site")
    for path in (ROOT / package).rglob("*.py")
}


def find_imports(path):
    """Yield the modules that a file imports, in functions and for type checking too."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else base for name in names)


def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: MODULES.keys() & set(find_imports(path)) for name, path in MODULES.items()}
    assert "sotto_app.services.platform.cache" in graph["sotto_app.apps"]  # inside a function
    TopologicalSorter(graph).prepare()  # Its CycleError lists the modules.
