"""FlopCounterMode must count Regard's calls as it counts torch's fused kernels."""

from functools import partial

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as torch_attention
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import regard
from tests.integrations.support import normal, on_devices

HEADS, DIM = 4, 64


def counted(function, inputs):
    with FlopCounterMode(display=False) as forward:
        o = function(*inputs)
    if not o.requires_grad:
        return [forward.get_total_flops()]
    with FlopCounterMode(display=False) as backward:
        o.backward(torch.ones_like(o))
    return [forward.get_total_flops(), backward.get_total_flops()]


def torchs(*lengths, dim_v=DIM):
    """For sequences of (queries, keys)."""
    totals = [0, 0]
    for queries, keys in lengths:
        q, k, v, o = ((1, HEADS, *x) for x in ((queries, DIM), (keys, DIM), (keys, dim_v), (queries, dim_v)))
        totals = [totals[0] + sdpa_flop_count(q, k, v), totals[1] + sdpa_backward_flop_count(o, q, k, v)]
    return totals


def int32(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


@on_devices
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [torch_attention, regard.scaled_dot_product_attention], ids=["switch", "direct"])
def test_dense(device, function, compiled):
    inputs = normal(device, (2, HEADS, 33, DIM), (2, 2, 70, DIM), (2, 2, 70, 32))

    def call(*x):
        return function(*x, is_causal=True, enable_gqa=True)

    with regard.use_in_torch():
        if compiled:
            torch._dynamo.reset()
            call = torch.compile(call, backend="aot_eager")
            call(*inputs)
        assert counted(call, inputs) == torchs((33, 70), (33, 70), dim_v=32)
    torch._dynamo.reset()  # it would never again compile what it has met under the counter


@on_devices
def test_packed(device):
    cu_q, cu_kv = int32(device, 0, 30, 37, 37, 80), int32(device, 0, 5, 40, 50, 90)
    inputs, expected = normal(device, *[(90, HEADS, DIM)] * 3), torchs((30, 5), (7, 35), (43, 40))
    assert counted(partial(regard.attention, cu_seqlens_q=cu_q, cu_seqlens_kv=cu_kv), inputs) == expected
    with regard.use_in_torch():
        assert counted(lambda *x: varlen_attn(*x, cu_q, cu_kv, 43, 40), inputs) == expected


@on_devices
def test_pages_and_out(device):
    inputs = normal(device, (2, 3, HEADS, DIM), *[(6, 16, HEADS, DIM)] * 2, grad=False)
    pages = {"page_table": int32(device, (0, 1, 2), (3, 4, 5)), "seqlens_kv": int32(device, 40, 9)}
    call = partial(regard.attention, out=torch.empty_like(inputs[0]), **pages)
    assert counted(call, inputs) == torchs((3, 40), (3, 9))[:1]


def test_offsets_with_no_values():
    inputs = [torch.empty(90, HEADS, DIM, device="meta", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]

    def ours(sequences):
        cu = torch.empty(sequences + 1, dtype=torch.int32, device="meta")
        return counted(
            partial(regard.attention, cu_seqlens_q=cu, cu_seqlens_kv=cu, max_seqlen_q=45, max_seqlen_kv=45), inputs
        )

    assert ours(3) == torchs(*[(45, 45)] * 3)
    assert ours(90) == torchs((90, 45))  # most of them must be unused
