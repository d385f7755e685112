"""docs/reference/python.md."""

import inspect
import re

import regard
from tests.harness.binding import ROOT
from tests.integrations.support import run_examples

PAGE = (ROOT / "docs/reference/python.md").read_text()


def test_the_examples_run(device):
    assert run_examples("reference/python.md", device)["o"].device.type == device


def test_the_table_has_every_option():
    table = PAGE[PAGE.index("| Option |") :].split("\n\n")[0]
    listed = [name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])]
    assert sorted(listed) == sorted(list(inspect.signature(regard.attention).parameters)[3:])
