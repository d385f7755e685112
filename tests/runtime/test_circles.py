"""No file of the product depends on itself, through includes or imports."""

import ast
import graphlib
import re

import pytest

from tests.runtime.programs import ROOT

FOLDERS = ("src", "kernels", "cli", "python")


def included(path, root):
    for name in re.findall(r'^\s*#\s*include\s+"([^"]+)"', path.read_text(), re.MULTILINE):
        yield from [file for base in (path.parent, root / "src", root / "kernels") if (file := base / name).exists()][
            :1
        ]


def module_file(stem):
    return next((file for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.exists()), None)


def imported(path, root):
    """`from a import b` needs the module b, or if there is none, a."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (module_file(root.joinpath("python", *alias.name.split("."))) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1] if node.level else root / "python"
            base = base.joinpath(*(node.module or "").split("."))
            for alias in node.names:
                if not (base / f"{alias.name}.pyi").exists():  # an extension, which imports nothing
                    yield module_file(base / alias.name) or module_file(base)


def dependencies(root):
    graph = {}
    for path in (path for folder in FOLDERS for path in (root / folder).rglob("*")):
        if path.suffix in (".c", ".h", ".cu", ".py"):
            needed = (imported if path.suffix == ".py" else included)(path, root)
            graph[path] = {file.resolve() for file in needed if file} - {path}
    return graph


def circle(root):
    try:
        graphlib.TopologicalSorter(dependencies(root.resolve())).prepare()
    except graphlib.CycleError as error:
        return [str(path) for path in reversed(error.args[1])]
    return []


def test_no_file_is_in_a_circle():
    assert circle(ROOT) == []


@pytest.mark.parametrize(
    "files",
    [
        {"src/a/a.h": '#include "b/b.h"', "kernels/b/b.h": '#include "a/a.h"'},
        {"cli/a.h": '#include "b.h"', "cli/b.h": '#  include "a.h"'},
        {"python/p/a.py": "from . import b", "python/p/b.py": "def f():\n    from p.a import g"},
    ],
)
def test_a_circle_is_found(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert len(circle(tmp_path)) == 3
