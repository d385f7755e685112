"""Runs a sample of FlashAttention's own tests/test_flash_attn.py against regard.flash_attn.

python -m tests.integrations.flash_attn_suite PATH_OF_A_FLASH_ATTENTION_CHECKOUT

Nothing of FlashAttention is built. Its tests need einops. They have half a million cases, which pytest takes minutes
to list, so this draws from their parameters and calls them in forked processes.
"""

import argparse
import collections
import contextlib
import importlib
import io
import json
import math
import random
import re
import sys
import time
import traceback
import types
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from regard import flash_attn
from tests.integrations.suite_workers import CONTEXT, USUAL_JOBS, run_workers, settle_gpu, take_next, with_room

LEAST_OF_EACH_TEST = 4
SPARE_DRAWS = 3  # for each case that is wanted, since the tests skip many


def install_module(name, **attributes):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(attributes)
    return module


def stand_in_for_flash_attn(checkout):
    """The seven functions are Regard's. Padding and the expected rotary come from the checkout's plain torch code."""
    functions = {name: getattr(flash_attn, name) for name in flash_attn.__all__ if name != "install"}
    install_module("flash_attn", __path__=[str(checkout / "flash_attn")], **functions)
    # The tests undo a scaling of the returned weights by blocks of keys. Regard scales a row as one block.
    install_module("flash_attn.flash_attn_interface", _get_block_size_n=lambda *_: 2**30, USE_TRITON_ROCM=False)
    install_module("flash_attn.ops.triton.rotary", apply_rotary=None)
    rotary = importlib.import_module("flash_attn.layers.rotary")

    def apply_rotary_emb(x, cos, sin, seqlen_offsets, interleaved):
        rows = seqlen_offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        return rotary.apply_rotary_emb_torch(x.float(), cos[rows].float(), sin[rows].float(), interleaved).to(x.dtype)

    rotary.apply_rotary_emb = apply_rotary_emb


def load_tests(checkout, device):
    stand_in_for_flash_attn(checkout)
    path = checkout / "tests" / "test_flash_attn.py"
    names = {}
    # A process that has used CUDA cannot fork. On an H100 the tests leave out no dtype and no gradient.
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        exec(compile(path.read_text().replace('"cuda"', f'"{device}"'), str(path), "exec"), names)
    return {name: test for name, test in names.items() if name.startswith("test_")}


def axes_of(test, longest):
    """For each parametrize mark, the keyword arguments that it offers."""
    axes = []
    for mark in test.pytestmark:
        if mark.name == "parametrize":
            names = mark.args[0].split(",")
            choices = [dict(zip(names, row if len(names) > 1 else [row], strict=True)) for row in mark.args[1]]
            too_long = [any(x > longest for name, x in row.items() if name.startswith("seqlen")) for row in choices]
            axes.append([row for row, skip in zip(choices, too_long, strict=True) if not skip])
    return axes


def draw_cases(tests, count, longest, seed):
    """Distinct cases: a few of every test, then at random, with the tests weighted by their size to the power 3/4."""
    generator = random.Random(seed)
    axes = {name: axes_of(test, longest) for name, test in tests.items()}
    sizes = {name: math.prod(map(len, axes[name])) for name in tests}
    turns = [name for name in tests if sizes[name]] * LEAST_OF_EACH_TEST
    turns += generator.choices(list(tests), [size**0.75 for size in sizes.values()], k=count)
    cases = {}
    for name in turns:
        arguments = {key: value for axis in axes[name] for key, value in generator.choice(axis).items()}
        cases[name, str(arguments)] = name, arguments
    return list(cases.values())


def run_case(test, arguments):
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            test(**arguments)
    except pytest.skip.Exception:
        return {"status": "skipped"}
    except (Exception, pytest.fail.Exception) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame for frame in frames if frame.filename == test.__code__.co_filename][-1]
        kind = f"line {line.lineno}: {line.line} [{type(error).__name__}]"
        return {"status": "failed", "kind": kind, "error": str(error)[:600], "printed": printed.getvalue()}
    return {"status": "passed"}


def work(tests, cases, taken, finished, options):
    """Logs each case before and after it runs. Ends with an error if a case has cost the process its GPU."""
    torch.set_num_threads(1)
    with options.log.open("a", buffering=1) as log:
        while finished.value < options.cases:
            index = take_next(taken)
            if index >= len(cases):
                return
            name, arguments = cases[index]
            case = {"index": index, "test": name, "arguments": arguments}
            log.write(
                json.dumps(case | {"status": "unfinished", "kind": "crashed, or time ran out"}, default=str) + "\n"
            )
            result = with_room(partial(run_case, tests[name], arguments))
            log.write(json.dumps(case | result, default=str) + "\n")
            with finished.get_lock():
                finished.value += result["status"] != "skipped"
            if options.device == "cuda":
                settle_gpu()


def report(log):
    """Returns how many cases passed, and how many ran."""
    results = {result["index"]: result for result in map(json.loads, log.read_text().splitlines())}
    ran = [result for result in results.values() if result["status"] != "skipped"]
    for name in sorted({result["test"] for result in ran}):
        own = [result for result in ran if result["test"] == name]
        print(f"{sum(result['status'] == 'passed' for result in own):5} of {len(own):4} {name}")
        for kind, count in collections.Counter(result["kind"] for result in own if "kind" in result).most_common():
            print(f"{count:18} {kind}")
    return sum(result["status"] == "passed" for result in ran), len(ran)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("checkout", type=Path)
    add("--cases", type=int, default=2000, help="how many to run, not counting skipped ones (default: %(default)s)")
    add("--tests", default="", metavar="REGEX", help="only the tests whose names match")
    add("--seed", type=int, default=0)
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--longest", type=int, default=sys.maxsize, metavar="TOKENS", help="leave out longer sequences")
    add("--jobs", type=int, default=USUAL_JOBS)
    add("--seconds", type=float, default=600, help="when to stop and report (default: %(default)s)")
    add("--log", type=Path, default=Path("flash_attn_suite.jsonl"), help="each case, and what a failed one printed")
    options = parser.parse_args()
    if not (options.checkout / "tests" / "test_flash_attn.py").is_file():
        parser.error(f"{options.checkout} has no tests/test_flash_attn.py")
    if options.device == "cuda" and not torch.cuda.device_count():  # this count does not start CUDA
        parser.error("torch sees no GPU; --device cpu --longest 256 runs without one")
    importlib.import_module("torch.fx.experimental.symbolic_shapes")  # or each worker would, in its first backward
    tests, start = load_tests(options.checkout, options.device), time.monotonic()
    tests = {name: test for name, test in tests.items() if re.search(options.tests, name)}
    if not tests:
        parser.error(f"--tests is {options.tests}, which matches no test")
    options.log.write_text("")
    cases = draw_cases(tests, SPARE_DRAWS * options.cases, options.longest, options.seed)
    run_workers(work, (tests, cases, CONTEXT.Value("i"), CONTEXT.Value("i"), options), options.jobs, options.seconds)
    passed, ran = report(options.log)
    print(f"{passed} of {ran} cases passed in {time.monotonic() - start:.0f} s; the details are in {options.log}")
    return passed < max(ran, options.cases)


if __name__ == "__main__":
    sys.exit(main())
