"""Each page's Python blocks, as one program."""

import itertools
import re
import subprocess
import sys

import pytest
import torch

from tests.docs.pages import PAGES, blocks, missing_packages, program, read, run_python
from tests.harness.philox import philox
from tests.integrations.support import calls_from

JAX_PAGE = "docs/guide/jax.md"
FENCES = {
    "python": ("", "gpu", "file"),
    "sh": ("", "gpu", "slow", "setup"),
    "csv": ("file",),
    "c": ("",),
    "text": ("",),
}
WITH_PYTHON = [page for page in PAGES if program(page, "cuda") and page != JAX_PAGE]
RUNS = [(page, "cpu") for page in WITH_PYTHON] + [
    pytest.param(page, "cuda", marks=pytest.mark.gpu)
    for page in WITH_PYTHON
    if "torch.cuda.is_available()" in program(page) or blocks(page, "python", ("gpu",))
]


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_by_a_missing_or_misspelt_fence(page):
    found = blocks(page)
    assert 2 * len(found) == read(page).count("```")
    for block in found:
        assert block.mark.partition("=")[0] in FENCES.get(block.language, ()), f"{page}:{block.line}"


@pytest.mark.parametrize(("page", "device"), RUNS)
def test_the_program_runs_and_prints_what_the_page_shows(page, device, capsys):
    torch.manual_seed(0)
    names = run_python(page, device)
    printed = capsys.readouterr().out
    if "o" in names:
        assert names["o"].isfinite().all()
    if "device" in names:
        assert names["o"].device.type == device
    for code, output in itertools.pairwise(blocks(page)):
        follows_at_once = output.line == code.line + code.code.count("\n") + 3
        if (code.language, output.language) == ("python", "text") and follows_at_once:
            assert output.code in printed
    if missing := [name for block in blocks(page, "python") for name in missing_packages(block)]:
        pytest.skip(f"{missing[0]} is not installed, so its example was left out; the page's others passed")


def test_the_model_of_the_switching_guide_gives_regard_its_window():
    with calls_from("transformers") as calls:
        run_python("docs/guide/switching.md")
    assert [call["window"] for call in calls] == [(31, 0)] * 2


def test_the_jax_guide_runs_without_torch():
    pytest.importorskip("flax")
    code = f"import sys; sys.modules['torch'] = None{program(JAX_PAGE)}assert dq.shape == q.shape and dq.any()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_dropouts_mapping_gives_the_pages_vectors():
    page = "docs/reference/dropout.md"
    names = run_python(page)
    names["philox"] = philox
    rows = re.findall(r"^\|(.*)\| `(0x\w+)` \|$", read(page), re.MULTILINE)
    assert rows
    for cells, mask in rows:
        *position, j, p = (eval(cell.strip(" `").replace("^", "**")) for cell in cells.split("|"))
        assert sum(names["keeps"](*position, j + n, p) << n for n in range(64)) == int(mask, 16)
