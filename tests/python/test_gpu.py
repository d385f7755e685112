"""CUDA graphs, streams, threads and what a call asks of the device."""

import subprocess
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

import regard
from tests.engines.suites import PACKED, PADDED
from tests.harness.case import Packed, Padded
from tests.python.support import arguments, assert_same, judge, lengths, normal, problem_on, step

pytestmark = pytest.mark.gpu
BUSY_CLOCKS = 1_000_000_000  # over half a second
either_mode = pytest.mark.parametrize("deterministic", [False, True])


def captured(function, pool=None):
    """With no call beforehand, so that the plans may be made during the capture."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        results = function()
    torch.cuda.synchronize()  # torch writes the generator's state on the capture's stream, which no replay waits for
    return graph, results


def replay_as(case, problem, graph, results):
    fresh = problem_on("cuda", case)
    for name, buffer in fresh.buffers.items():
        problem.buffers[name].raw.copy_(buffer.raw)
    graph.replay()
    judge(fresh, results)


def packed(*sizes):
    side = Packed(sizes, gaps=(len(sizes) % 3,) * len(sizes))
    return PACKED.but(q=side.but(spare=600 - side.tokens), seed=sum(sizes), hints=(100, 100), fused="qkv")


@either_mode
def test_graphs_share_a_pool_and_replay_with_new_lengths_and_data(deterministic):
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    for batch in range(5, 0, -1):
        problem = problem_on("cuda", packed(*[100] * batch).but(deterministic=deterministic))
        graphs[batch] = problem, *captured(lambda problem=problem: step(problem, arguments(problem)), pool)
    for sizes in ((200, 0, 300), (1, 2, 3, 400, 129), (560,), (0, 0), (64, 128, 193, 5), (0, 500, 0, 0, 1), (7,)):
        replay_as(packed(*sizes), *graphs[len(sizes)])


def test_a_padded_graph_replays_with_new_lengths():
    problem = problem_on("cuda", PADDED.but(heads=13))  # a head count that no other test has planned
    graph, results = captured(lambda: step(problem, arguments(problem)))
    for seed, (rows, keys) in enumerate((((1, 150, 0), (270, 129, 40)), ((0, 0, 129), (5, 0, 270)))):
        replay_as(problem.case.but(q=Padded(150, rows), kv=Padded(270, keys), seed=seed), problem, graph, results)


def test_dropout_is_new_in_each_replay_and_follows_the_seed():
    q, k, _ = normal("cuda", 1, 64, 1, 64)
    identity = torch.eye(64, dtype=q.dtype, device="cuda").view(q.shape)

    def weights_of_both_passes():
        v = identity.detach().requires_grad_()
        o = regard.attention(q, k, v, dropout_p=0.5)
        return o.detach()[0, :, 0], torch.autograd.grad(o, v, identity)[0][0, :, 0].T

    graph, (forward, backward) = captured(weights_of_both_passes)

    def dropped():
        graph.replay()
        assert torch.equal(forward == 0, backward == 0)
        return forward == 0

    torch.manual_seed(1)
    first, second = dropped(), dropped()
    assert 0.45 < (first != second).float().mean() < 0.55
    torch.manual_seed(1)
    assert torch.equal(dropped(), first)


def test_compiled_with_cuda_graphs():
    def layer(qkv, cu_seqlens):
        return regard.attention(*qkv.unbind(1), cu_seqlens_q=cu_seqlens, cu_seqlens_kv=cu_seqlens, deterministic=True)

    function = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for middle in (100, 0, 299, 170):
        qkv, cu_seqlens = normal("cuda", 300, 3, 2, 64, grad=True)[0], lengths("cuda", 0, middle, 300)
        d_o = normal("cuda", 300, 2, 64)[0]
        outputs = [call(qkv, cu_seqlens) for call in (function, layer)]
        assert_same(*([o, *torch.autograd.grad(o, qkv, d_o)] for o in outputs))


def warm(case):
    problem = problem_on("cuda", case)
    step(problem, arguments(problem))
    torch.cuda.synchronize()
    return problem


def test_a_side_stream_is_followed_and_never_waited_for():
    """q arrives late on the side stream, so work on any other stream would read NaN."""
    problem, stream = warm(PACKED), torch.cuda.Stream()
    q = problem.tensors["q"].clone()
    with torch.cuda.stream(stream):
        step(problem, arguments(problem))  # fills this stream's share of torch's allocator
        problem.tensors["q"].fill_(torch.nan)
        torch.cuda._sleep(BUSY_CLOCKS)
        arrived = stream.record_event()
        problem.tensors["q"].copy_(q)
        results = step(problem, arguments(problem))
    assert not arrived.query()
    torch.cuda.synchronize()
    judge(problem, results)


def test_two_streams_at_once():
    problems = [warm(PACKED.but(heads=16, seed=seed)) for seed in range(2)]
    streams, results = [torch.cuda.Stream() for _ in problems], {}
    for _ in range(5):
        for problem, stream in zip(problems, streams, strict=True):
            with torch.cuda.stream(stream):
                results[problem] = step(problem, arguments(problem))
    torch.cuda.synchronize()
    for problem in problems:
        judge(problem, results[problem])


def test_the_backward_is_autograd_s_first_cuda_call():
    script = """
import torch, regard
q, k, v, d_o = (torch.ones(1, 70, 2, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(4))
spare = [torch.empty_like(q) for _ in range(40)]  # so that the allocator need not call CUDA either
del spare
regard.attention(q, k, v).backward(d_o)
assert (v.grad - 1).abs().max() < 0.02
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(1):
        problem = problem_on("cuda", PACKED)
    results = step(problem, arguments(problem))
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        judge(problem, results)


def traced(function):
    """The names of what the GPU ran, and of the host's calls that wait or copy."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace, record_function("whole"):
        function()
    on_host = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CPU]
    on_gpu = {event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA}
    end = next(event.time_range.end for event in on_host if event.name == "whole")  # the profiler itself then waits
    names = {event.name for event in on_host if event.time_range.start < end}
    words = ("synchronize", "memcpy", "copy", "clone", "contiguous", "item")
    return on_gpu - {"whole"}, {name for name in names if any(word in name.lower() for word in words)}


@either_mode
def test_a_packed_step_runs_only_regard_s_kernels_and_never_waits_or_copies(deterministic):
    problem = warm(PACKED.but(fused="qkv", deterministic=deterministic))
    given = arguments(problem)
    on_gpu, suspects = traced(lambda: step(problem, given))
    assert len(on_gpu) >= 2
    assert {name for name in on_gpu if not name.startswith("regard_")} == suspects == set()

    on_gpu, suspects = traced(lambda: given["cu_seqlens_q"][1].item())
    assert any("DtoH" in name for name in on_gpu)
    assert "cudaStreamSynchronize" in suspects


@either_mode
def test_memory_is_linear_in_the_token_count(deterministic):
    """One long sequence among many short ones: batch times longest is 500 times the token count."""
    tokens = 32768
    cu_seqlens = lengths("cuda", 0, *range(tokens // 2, tokens + 1, 16))
    inputs = normal("cuda", tokens, 4, 128, grad=True)
    options = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_kv": cu_seqlens, "deterministic": deterministic}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    o = regard.attention(*inputs, causal=True, **options)
    torch.autograd.grad(o, inputs, o.detach())
    assert torch.cuda.max_memory_allocated() - before < 16 * o.nbytes  # four of them are the results
