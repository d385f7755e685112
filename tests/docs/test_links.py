"""Whatever the pages point to exists: pages, headings, files of the repository, and names in its source."""

import collections
import functools
import re

import pytest

from tests.docs.pages import PAGES, ROOT, read

markdown_it = pytest.importorskip("markdown_it")

FOLDERS = (".ci", "bench", "cli", "cmake", "docs", "examples", "include", "kernels", "python", "src", "tests")
SOURCES = (".c", ".h", ".cu", ".py", ".pyi", ".sh", ".txt", ".cmake", ".toml")
PATHS = [*ROOT.iterdir()] + [
    path for folder in FOLDERS for path in (ROOT / folder).glob("**/*") if "__pycache__" not in path.parts
]


@functools.cache
def tokens(page):
    return markdown_it.MarkdownIt("commonmark").enable("table").parse(read(page))


def spans(page, *types):
    return [child for token in tokens(page) for child in token.children or () if child.type in types]


@functools.cache
def anchors(page):
    """As GitHub makes them from the headings."""
    headings = [tokens(page)[index + 1] for index, token in enumerate(tokens(page)) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    counts = collections.Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}


def links(page):
    """The file and the anchor of each relative link."""
    for span in spans(page, "link_open", "image"):
        file, _, anchor = (span.attrGet("href") or span.attrGet("src")).partition("#")
        if "://" not in file:
            yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@functools.cache
def source():
    files = [path for path in PATHS if path.suffix in (*SOURCES, ".csv") or path.name == "Makefile"]
    return "\n".join(f"{path.name}\n{path.read_text()}" for path in files)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_links_to_every_page():
    linked = {file for file, _ in links("docs/README.md")}
    assert {page for page in PAGES if (ROOT / page).resolve() not in linked} == {"README.md", "docs/README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_paths_exist(page):
    """A path that starts with one of the top folders is whole. Any other may leave out its first folders."""
    missing = []
    for span in spans(page, "code_inline"):
        name = span.content
        if not re.fullmatch(r"[\w.][\w./-]*", name) or name.startswith(("build/", "dist/")):
            continue
        if "/" in name and name.split("/")[0] in FOLDERS:
            missing += [] if (ROOT / name).exists() else [name]
        elif name.endswith((*SOURCES, ".md", "/")):
            missing += [] if any(path.as_posix().endswith(f"/{name.rstrip('/')}") for path in PATHS) else [name]
    assert not missing


@pytest.mark.parametrize("page", PAGES)
def test_names_exist(page):
    """Any name with an underscore in the internals, and those with Regard's prefixes elsewhere."""
    pattern = r"\w+_\w+" if "internals" in page else r"(?i:rg|regard)_\w+"
    names = {span.content for span in spans(page, "code_inline") if re.fullmatch(pattern, span.content)}
    assert not {name for name in names if not re.search(rf"\b{name}\b", source())}


def test_the_pages_that_the_source_names_exist():
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", source()))
    assert named
    assert named <= set(PAGES)
