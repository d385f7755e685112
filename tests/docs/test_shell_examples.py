"""Each page's shell blocks. Those with a mark cannot run here, and are checked as far as they can be without."""

import argparse
import ast
import importlib.util
import os
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from bench import __main__ as benchmark
from tests.docs.pages import PAGES, ROOT, blocks, files
from tests.harness.binding import BUILD
from tests.runtime.programs import COMMAND, NO_DRIVER, nvdisasm_file, nvrtc_file, run

CHECKOUT = ("LICENSE", "bench", "examples", "tests")
MARKED = [(page, block) for page in PAGES for block in blocks(page, "sh") if block.mark]


@pytest.fixture
def folder(page, tmp_path):
    """Looks like the checkout, and has the page's own files."""
    for name in CHECKOUT:
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "build").symlink_to(BUILD)
    for name, text in files(page).items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", ("",))])
def test_the_commands_run(page, folder):
    programs = [BUILD, Path(sys.executable).parent, nvdisasm_file().parent, os.environ["PATH"]]
    variables = {"PATH": os.pathsep.join(map(str, programs)), "REGARD_NVRTC_FOLDERS": nvrtc_file().parent}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "REGARD_CUDA_DRIVER": NO_DRIVER, "REGARD_BUILD": BUILD}
    variables |= {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}  # torchrun stays on the loopback
    for block in blocks(page, "sh", ("",)):
        result = run("bash", "-e", "-o", "pipefail", "-c", block.code, env=variables, cwd=folder)
        assert result.returncode == 0, f"{page}:{block.line}\n{result.stdout}{result.stderr}"


class ParsedError(Exception):
    """Ends a program once it has accepted its arguments."""


def check_module(module, arguments, monkeypatch):
    """Runs `python -m module` until it has parsed its arguments. One that is given none need only have a program."""
    spec = importlib.util.find_spec(module)
    if spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{module}.__main__")
    if not arguments:
        assert "__name__ == '__main__'" in ast.unparse(ast.parse(Path(spec.origin).read_text()))
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args):
        parse(*args)
        raise ParsedError

    with monkeypatch.context() as patch, pytest.raises(ParsedError):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", [module, *arguments])
        runpy.run_path(spec.origin, run_name="__main__")


def check_rows(arguments):
    """The suites and rows that the command names exist. The files of earlier runs do not."""
    parsed = benchmark.parse_arguments(arguments)
    if not parsed.report and not parsed.tensors:
        assert benchmark.main([*arguments, "--list"]) == 0


@pytest.mark.parametrize(("page", "block"), MARKED, ids=[f"{page}:{block.line}" for page, block in MARKED])
def test_a_block_that_cannot_run_here_is_well_formed(page, block, folder, monkeypatch):
    assert run("bash", "-n", "-c", block.code).returncode == 0
    monkeypatch.chdir(folder)
    for line in block.code.splitlines():
        match shlex.split(line, comments=True):
            case ["python", "-m", "tests.cpu", *arguments]:  # it adds backends to the harness, so not in this process
                assert run(sys.executable, "-m", "tests.cpu", *arguments, "--help").returncode == 0
            case ["python", "-m", "bench", *arguments]:
                check_rows(arguments)
            case ["python", "-m", module, *arguments]:
                check_module(module, arguments, monkeypatch)
            case ["make", *arguments]:
                result = run("make", "--dry-run", f"PYTHON={sys.executable}", *arguments, cwd=ROOT)
                assert result.returncode == 0, result.stderr
            case ["regard", "compile", *arguments]:  # `variants` takes the same target and filter
                assert run(COMMAND, "variants", *arguments).returncode == 0
            case ["vllm", "serve", _, flag, backend, *_]:  # tests/vllm gives this flag to vLLM's parser
                assert flag == "--attention-backend" and backend in ("REGARD", "REGARD_MLA")
            case words:  # tests/packaging and tests/c/test_install.sh install the project
                assert words[0] in ("pip", "cmake", "export"), f"nothing checks this line: {line}"
