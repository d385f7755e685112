"""How torch's setting for fp32 matrix products reaches a call."""

from unittest import mock

import pytest
import torch

import regard
from regard._binding import launch
from regard._binding.call import Call
from regard._ops.operators import ATTENTION

MATMUL = torch.backends.cuda.matmul
SETTERS = {
    "allow_tf32": lambda: setattr(MATMUL, "allow_tf32", True),
    "fp32_precision": lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    "all_backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "matmul_precision": lambda: torch.set_float32_matmul_precision("high"),
}


@pytest.fixture(autouse=True)
def _restore_the_setting():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = MATMUL.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def inputs(dtype=torch.float32):
    return [torch.ones(1, 9, 2, 16, dtype=dtype, requires_grad=True) for _ in range(3)]


def rounds(dtype=torch.float32, **options):
    return ".tf32" in str(regard.explain(*inputs(dtype), target=90, **options).variants)


@pytest.mark.parametrize("setter", SETTERS)
def test_each_of_torchs_settings_is_followed(setter):
    assert not rounds() and rounds(allow_tf32=True)
    SETTERS[setter]()
    assert rounds() and not rounds(allow_tf32=False) and not rounds(torch.bfloat16)


@pytest.mark.parametrize("allowed", [False, True])
def test_the_backward_has_the_forwards_setting(allowed):
    MATMUL.allow_tf32 = allowed
    o = regard.attention(*inputs())
    MATMUL.allow_tf32 = not allowed
    with mock.patch.object(launch, "backward", wraps=launch.backward) as backward:
        o.sum().backward()
    assert bool(backward.call_args.args[0].allow_tf32) == allowed


def test_the_short_way_of_sdpa_has_the_setting_in_both_passes():
    MATMUL.allow_tf32 = True
    with mock.patch.object(regard._C, "try_sdpa", wraps=regard._C.try_sdpa) as forward:
        o = regard.scaled_dot_product_attention(*inputs())
    MATMUL.allow_tf32 = False
    long_backward = mock.patch.object(regard._C, "try_sdpa_backward", return_value=None)
    with mock.patch.object(launch, "backward", wraps=launch.backward) as backward, long_backward:
        o.sum().backward()
    assert forward.call_args.args[7] is backward.call_args.args[0].allow_tf32 is True


def test_a_graph_is_traced_again_under_another_setting():
    settings = []

    def note(graph, _):
        calls = (node.args for node in graph.graph.nodes if "regard.attention" in str(node.target))
        settings.extend(Call(*ATTENTION.unpack(args)).allow_tf32 for args in calls)
        return graph

    compiled = torch.compile(lambda *qkv: regard.attention(*qkv), backend=note, fullgraph=True)
    compiled(*inputs())
    MATMUL.fp32_precision = "tf32"
    compiled(*inputs())
    assert settings == [None, True]
