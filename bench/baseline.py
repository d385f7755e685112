"""Imports a second build of Regard beside the first, so that both can be timed in the same turns."""

import importlib
import re
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType


def find_package(folder: Path) -> Path:
    for package in (folder / "python" / "regard", folder / "regard", folder):
        if any(package.glob("_C.*so")):
            return package
    raise ValueError(f"--baseline is {folder}; it must be a build folder, or hold a regard package that is built")


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "regard"}


@cache
def import_build(package: Path) -> ModuleType:
    """Imports a copy, whose torch operators get a namespace of their own, and leaves sys.modules as it was."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(package, Path(folder, "regard"), ignore=shutil.ignore_patterns("__pycache__", "bin"))
        for source in copy.rglob("*.py"):
            source.write_bytes(re.sub(rb"regard(?=::)|(?<=\bops\.)regard\b", b"regard_baseline", source.read_bytes()))
        first = _take_modules()
        sys.path.insert(0, folder)
        try:
            return importlib.import_module("regard")
        finally:
            sys.path.remove(folder)
            _take_modules()
            sys.modules.update(first)
