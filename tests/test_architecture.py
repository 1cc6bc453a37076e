"""The rules of `docs/architecture.md` that neither import-linter nor ruff can check."""

import ast
import re

from tests.support import ROOT

PACKAGE = ROOT / "nni_compress"
SOURCES = sorted(PACKAGE.rglob("*.py"))


def test_the_top_level_has_no_loose_modules():
    allowed = {"__init__", "__main__", "cli", "errors", "models"}
    assert {path.stem for path in PACKAGE.glob("*.py")} == allowed


def test_no_file_is_longer_than_400_lines():
    assert [path for path in SOURCES if len(path.read_text().splitlines()) > 400] == []


def test_no_module_imports_a_private_name_of_another():
    private = [
        (path.name, alias.name)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nni_compress")
        for alias in node.names
        if alias.name.startswith("_") and not alias.name.endswith("__")
    ]
    assert private == []


def test_the_manual_lists_every_part():
    page = (ROOT / "docs/architecture.md").read_text()
    parts = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert [part for part in parts if f"`{part}/`" not in page] == []


def test_no_kernel_uses_a_macro_that_breaks_a_wheel_in_an_older_python():
    """In the headers of Python 3.12, these return None or a bool without taking a reference."""
    sources = list(PACKAGE.rglob("*.[ch]"))
    assert sources
    assert [path.name for path in sources if re.search(r"Py_RETURN_\w+;", path.read_text())] == []
