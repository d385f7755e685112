"""Runs torch's own tests of attention, its test/test_transformers.py, under regard.use_in_torch.

python -m tests.integrations.torch_suite PATH_OF_test_transformers.py

They need expecttest, which may lie beside that file. There are tens of thousands, so they are taken in a seeded order
that starts with a few of every test. One that fails is run again without the switch.
"""

import argparse
import collections
import contextlib
import importlib
import io
import json
import os
import random
import re
import sys
import time
import traceback
import unittest
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import regard
from regard._sdpa import use_in_torch as switch
from tests.integrations.suite_workers import CONTEXT, USUAL_JOBS, run_workers, settle_gpu, take_next, with_room

LEAST_OF_EACH_TEST = 3
CRASHED = "the process crashed"


def load_cases(options):
    """(test, class, method) in the order of the seed. Importing the file starts CUDA, so each process does it."""
    sys.path.insert(0, str(options.file.parent))
    del sys.argv[1:]  # torch's helpers parse them
    by_test = collections.defaultdict(list)
    for class_name, cls in sorted(vars(importlib.import_module(options.file.stem)).items()):
        if isinstance(cls, type) and getattr(cls, "device_type", None) == options.device:
            for method in sorted(name for name in vars(cls) if name.startswith("test")):
                name = f"{class_name}.{method}"
                if re.search(options.tests, name) and not (options.skip and re.search(options.skip, name)):
                    by_test[f"{class_name}.{getattr(cls, method).__name__}"].append((cls, method))
    generator, first, rest = random.Random(options.seed), [], []
    for test, methods in by_test.items():
        generator.shuffle(methods)
        first += [(test, *case) for case in methods[:LEAST_OF_EACH_TEST]]
        rest += [(test, *case) for case in methods[LEAST_OF_EACH_TEST:]]
    return [*generator.sample(first, len(first)), *generator.sample(rest, len(rest))][: options.cases]


class Outcome(unittest.TestResult):
    def __init__(self, file):
        super().__init__()
        self.file, self.found = file, {"status": "passed"}

    def addSkip(self, test, reason):
        self.found = {"status": "skipped"}

    def addError(self, test, err):
        kind, error, trace = err
        lines = [frame for frame in traceback.extract_tb(trace) if Path(frame.filename) == self.file]
        where = f"line {lines[-1].lineno}: {lines[-1].line} " if lines else ""
        self.found = {"status": "failed", "kind": f"{where}[{kind.__name__}]", "error": str(error)[:600]}

    addFailure = addError

    def addSubTest(self, test, subtest, err):
        if err:
            self.addError(test, err)

    def addUnexpectedSuccess(self, test):
        self.found = {"status": "failed", "kind": "it was expected to fail", "error": ""}


def run_case(cls, method, file):
    outcome = Outcome(file)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True):
        unittest.TestSuite([cls(method)]).run(outcome)
    return outcome.found


def run_switched(cls, method, file):
    """Adds what became of the case's calls: how many Regard served, and why the others stayed with torch."""
    calls, dropouts = collections.Counter(), []
    serve, short_way, find_exception = switch._dense, switch._short_way, switch._better_in_torch

    def noted_exception(*args, **keywords):
        reason = find_exception(*args, **keywords)
        calls[reason or "it has a tensor subclass"] += 1  # unless it reaches noted_serve
        return reason

    def noted_serve(arguments):
        calls["it has a tensor subclass"] -= 1
        try:
            o = serve(arguments)
        except (NotImplementedError, ValueError) as error:
            declines = re.findall(r"(?:mma|cpu): declines: (?!the device).*", str(error))
            calls[re.sub(r"\b\d+\b", "N", declines[0] if declines else str(error))[:120]] += 1
            raise
        calls["served"] += 1
        dropouts.append(arguments["dropout_p"])
        return o

    def noted_short_way(args, keywords):
        o = short_way(args, keywords)
        if o is not None:
            calls.update({"it has a tensor subclass": -1, "served": 1})
            dropouts.extend(args[switch._DROPOUT_P :][:1])
        return o

    spies = {"_dense": noted_serve, "_short_way": noted_short_way, "_better_in_torch": noted_exception}
    with mock.patch.multiple(switch, **spies), regard.use_in_torch():
        result = run_case(cls, method, file)
    if "kind" in result and any(dropouts):
        result["kind"] += ", with dropout"
    return result | {"calls": +calls}


def work(taken, options):
    """Logs each case before and after it runs."""
    torch.set_num_threads(1)
    try:
        cases = load_cases(options)
    except Exception:
        traceback.print_exc()  # and ends well, since another process would do no better
        return
    with options.log.open("a", buffering=1) as log:
        while (index := take_next(taken)) < len(cases):
            test, cls, method = cases[index]
            case = {"index": index, "test": test, "method": method, "process": os.getpid()}
            log.write(json.dumps(case | {"status": "failed", "kind": CRASHED}) + "\n")
            case |= with_room(partial(run_switched, cls, method, options.file))
            log.write(json.dumps(case) + "\n")
            if options.device == "cuda":
                settle_gpu()
            if case["status"] == "failed":
                case["without"] = with_room(partial(run_case, cls, method, options.file))["status"]
                log.write(json.dumps(case) + "\n")


def report(log, stopped):
    """Returns whether any case ran, and none fails only under the switch."""
    results = {result["index"]: result for result in map(json.loads, log.read_text().splitlines())}.values()
    ended = [x for x in results if not (x.get("kind") == CRASHED and x["process"] in stopped)]
    ran = [x for x in ended if x["status"] != "skipped"]
    failed = [x for x in ran if x["status"] == "failed"]
    for test in sorted({x["test"] for x in failed}):
        own = [x for x in ran if x["test"] == test]
        print(f"{sum(x['status'] == 'passed' for x in own):5} of {len(own):4} pass: {test}")
        for kind, count in collections.Counter(x["kind"] for x in own if "kind" in x).most_common():
            also = sum(x.get("kind") == kind and x.get("without") == "failed" for x in own)
            print(f"{count:13} fail, {also} of them without the switch too: {kind}")

    calls = sum((collections.Counter(x.get("calls", {})) for x in ran), collections.Counter())
    served = calls.pop("served", 0)
    print(f"Regard served {served} of {served + calls.total()} calls. Why the others stayed with torch:")
    for reason, count in calls.most_common():
        print(f"{count:13} {reason}")
    reached = [x for x in ran if "served" in x.get("calls", {})]
    print(f"{sum(x['status'] == 'passed' for x in reached)} of the {len(reached)} cases in which it served one pass")
    also = sum(x.get("without") == "failed" for x in failed)
    print(f"{len(ran) - len(failed)} of all {len(ran)} pass, and {also} of the others fail without the switch too")
    print(f"{len(ended) - len(ran)} more were skipped, and {len(results) - len(ended)} ran out of time")
    return bool(ran) and also == len(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("file", type=lambda text: Path(text).resolve())
    add("--cases", type=int, help="how many to take (default: all)")
    add("--tests", default="", metavar="REGEX", help="only the cases whose Class.method matches")
    add("--skip", metavar="REGEX", help="leave out those that match")
    add("--seed", type=int, default=0)
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--jobs", type=int, default=USUAL_JOBS)
    add("--seconds", type=float, default=600, help="when to stop and report (default: %(default)s)")
    add("--log", type=Path, default=Path("torch_suite.jsonl"), help="each case, with a failed one's error")
    options = parser.parse_args()
    if not options.file.is_file():
        parser.error(f"{options.file} is not a file")
    if options.device == "cuda" and not torch.cuda.device_count():  # this count does not start CUDA
        parser.error("torch sees no GPU; --device cpu runs without one")
    options.log.write_text("")
    start = time.monotonic()
    is_clean = report(options.log, run_workers(work, (CONTEXT.Value("i"), options), options.jobs, options.seconds))
    print(f"That took {time.monotonic() - start:.0f} s; the details are in {options.log}")
    return not is_clean


if __name__ == "__main__":
    sys.exit(main())
