"""The pages of the manual, and their fenced blocks. docs/internals/testing.md says what a fence's mark means."""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
OPTIONAL = ("diffusers",)  # no later block of a page uses the names of one that imports these
FENCE = re.compile(r"^ *```(\w*) *(.*)\n((?s:.*?))^ *```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    mark: str
    code: str
    line: int  # of its opening fence


def read(page):
    return (ROOT / page).read_text()


def blocks(page, language=None, marks=None):
    text = read(page)
    found = [Block(*match.groups(), text.count("\n", 0, match.start()) + 1) for match in FENCE.finditer(text)]
    return [block for block in found if language in (None, block.language) and (not marks or block.mark in marks)]


def files(page):
    """The text of each block that is marked file=NAME, by that name."""
    return {block.mark.removeprefix("file="): block.code for block in blocks(page) if block.mark.startswith("file=")}


def missing_packages(block):
    imported = re.findall(r"^(?:from|import) (\w+)", block.code, re.MULTILINE)
    return [name for name in OPTIONAL if name in imported and importlib.util.find_spec(name) is None]


def program(page, device="cpu"):
    """The page's Python blocks, each on the lines that it has in the page, so that a traceback points there."""
    text = ""
    for block in blocks(page, "python", ("", "gpu") if device == "cuda" else ("",)):
        if not missing_packages(block):
            text += "\n" * (block.line - text.count("\n")) + block.code
    return text


def run_python(page, device="cpu", code=None):
    """Runs the page's program, or other code of the page, on that device. Returns its variables."""
    names = {}
    with mock.patch("torch.cuda.is_available", return_value=device == "cuda"):
        exec(compile(code or program(page, device), ROOT / page, "exec"), names)
    return names
