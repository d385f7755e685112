"""python -m regard, and the processes that its program starts."""

import os
import subprocess
import sys
import venv

import pytest

from regard import __main__ as launcher
from tests.integrations.support import on_devices

LAUNCH = ("-m", "regard", "--replace")
REPORT = """
import os, sys
print(sys.argv, sys.path, __name__, getattr(__spec__, "name", None), sys.flags, sorted(globals()), input())
print("torch" in sys.modules, sys.modules["sitecustomize"].__file__)
print(sorted(item for item in os.environ.items() if not item[0].startswith(("REGARD_FLASH_ATTN", "PYTHONPATH"))))
if "fail" in sys.argv:
    raise KeyError("as asked")
sys.exit(7)
"""
PROBE = "import importlib.util; print(importlib.util.find_spec('flash_attn').origin, flush=True)"
WORKERS = f"""
import multiprocessing, subprocess, sys

if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        worker = multiprocessing.get_context(method).Process(target=exec, args=({PROBE!r},))
        worker.start()
        worker.join()
    for python in (sys.executable, sys.argv[1]):
        subprocess.run([python, "-c", {PROBE!r}])
"""
MODEL = """
import sys, torch, transformers
from flash_attn.bert_padding import unpad_input

config = transformers.LlamaConfig(vocab_size=8, hidden_size=64, num_attention_heads=1, num_hidden_layers=2)
model = transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2", dtype=torch.bfloat16)
model.to(sys.argv[1])(torch.arange(8, device=sys.argv[1])[None]).last_hidden_state.sum().backward()
checks = sys.modules["transformers.modeling_flash_attention_utils"]
print(checks._flash_fn.__module__, unpad_input.__module__)
"""


def python(*arguments, folder, **variables):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    result = subprocess.run(command, cwd=folder, env=environment, input="typed\n", capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr


def path_with(folder):
    return os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


@pytest.mark.parametrize(
    ("options", "program", "status"),
    [((), ("jobs/report.py", "--replace", "-m", "a b"), 7), (("-O", "-W", "ignore"), ("-m", "jobs.report", "fail"), 1)],
)
def test_the_program_cannot_tell_it_from_python(tmp_path, options, program, status):
    for name, text in (("jobs/report.py", REPORT), ("site/sitecustomize.py", "")):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    place = {"folder": tmp_path, "PYTHONPATH": path_with(tmp_path / "site")}
    expected = python(*options, *program, **place)
    assert expected[0] == status
    assert python(*options, *LAUNCH, *program, **place) == expected


@pytest.mark.parametrize(
    ("typed", "kept"), [("-mregard", []), ("-um regard", ["-u"]), ("-X dev -Bmregard", ["-X", "dev", "-B"])]
)
def test_every_spelling_of_the_module_option(monkeypatch, typed, kept):
    monkeypatch.setattr(sys, "orig_argv", ["python", *typed.split(), "-m", "regard"])
    monkeypatch.setattr(sys, "argv", ["__main__.py", "-m", "regard"])
    assert launcher._interpreter_options() == kept


@pytest.mark.parametrize(("arguments", "status"), [([], 2), (["--replace"], 2), (["--help"], 0)])
def test_usage(monkeypatch, capsys, arguments, status):
    monkeypatch.setattr(sys, "argv", ["__main__.py", *arguments])
    assert launcher.main() == status
    assert "usage: python -m regard" in capsys.readouterr()[bool(status)]


def test_an_option_that_would_lose_the_hook_is_refused(tmp_path):
    start = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module('regard', run_name='__main__')"
    status, _, error = python("-E", "-c", start, "job.py", folder=tmp_path)
    assert (status, "-E, -I and -S" in error) == (2, True)


def test_a_real_one_is_replaced_only_on_request_and_only_in_this_environment(tmp_path):
    real = tmp_path / "site" / "flash_attn.py"
    real.parent.mkdir()
    real.touch()
    (tmp_path / "workers.py").write_text(WORKERS)
    venv.create(tmp_path / "other", symlinks=True)
    program = ("workers.py", tmp_path / "other" / "bin" / "python")
    place = {"folder": tmp_path, "PYTHONPATH": path_with(real.parent)}
    status, output, error = python("-m", "regard", *program, **place)
    assert (status, output) == (1, "")
    assert f"would hide the flash_attn at {real}" in error
    assert python(*LAUNCH, *program, **place) == (0, "regard\n" * 3 + f"{real}\n", "")


def test_the_workers_of_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(PROBE)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    status, output, error = python(*LAUNCH, *torchrun, "job.py", folder=tmp_path)
    assert (status, output.count("regard")) == (0, 2), error


@on_devices
def test_an_unedited_transformers_program(tmp_path, device):
    status, output, error = python(*LAUNCH, "-c", MODEL, device, folder=tmp_path)
    assert (status, output.split()) == (0, ["regard.flash_attn._v2", "regard.flash_attn._bert_padding"]), error
