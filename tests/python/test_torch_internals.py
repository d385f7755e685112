"""A torch that has renamed one of the private names that Regard uses."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import regard
from regard import _torch_internals as internals

PACKAGE = Path(regard.__file__).parent


def test_without_any_one_name_attention_works_and_what_needs_it_says_so():
    job = Path(__file__).with_name("renamed_torch_job.py")
    result = subprocess.run([sys.executable, job], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    verdicts = json.loads(result.stdout)
    assert {path: text for path, text in verdicts.items() if text != "passed"} == {}
    looked_up = re.findall(r'_(?:find|need)\("(.*?)"', Path(internals.__file__).read_text())
    assert len(looked_up) > 20
    assert set(looked_up) <= set(verdicts)


@pytest.mark.parametrize(("node", "name"), [(SimpleNamespace(), "hint"), (SimpleNamespace(hint=None), "expr")])
def test_a_symbolic_size_without_a_member_is_refused_by_name(node, name):
    with pytest.raises(RuntimeError, match=rf"torch.SymInt.node.{name}, .*{re.escape(torch.__version__)}"):
        internals.hint_and_expression(torch.SymInt(node))


def test_a_tracer_without_its_flag_is_refused_by_name():
    tracer = mock.patch("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx", object)
    with tracer, pytest.raises(RuntimeError, match=rf"one_graph, .*{re.escape(torch.__version__)}"):
        internals.compiles_one_graph()


def private_names(source):
    """Those imported from torch, and the private attributes of anything but self."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            names = [name for path in paths if path[0] == "torch" for name in path]
        else:
            continue
        yield from (name for name in names if re.match("_[^_]", name))


def test_no_other_module_uses_a_private_name_of_torch():
    named_tuple = {"_fields", "_make", "_replace"}
    ours = {"_receiver", "_data", "_shape", "_updated_before"}
    of_transformers = {"_attn_implementation", "_preprocess_mask_arguments", "_supports_sdpa"}
    of_vllm = {"_k_scale", "_v_scale"}
    allowed = named_tuple | ours | of_transformers | of_vllm
    found = {path: set(private_names(path.read_text())) - allowed for path in PACKAGE.rglob("*.py")}
    assert "_dispatch_cache" in found.pop(Path(internals.__file__))
    assert {path: names for path, names in found.items() if names} == {}
