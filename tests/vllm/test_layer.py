"""The backend's classes on one step's batch, beside the formula in float64. Every unused slot holds NaN."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention.chunked_local_attention import create_chunked_local_attention_backend
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import regard
from regard.vllm._backend import RegardBackend
from tests.vllm.cpu_platform import FP8

# Each request's (queries, keys): a later chunk, a decode, a token with its drafts, a first chunk, and padding.
MIXED = (37, 150), (1, 97), (4, 33), (18, 18), (0, 0)
PAGES, PADDING = 320, 3


@pytest.fixture(autouse=True)
def config():
    torch.manual_seed(0)
    with set_current_vllm_config(config := VllmConfig()):
        yield config


class Step:
    """A layer in the middle of a cache of three, which the backend itself has filled."""

    def __init__(self, device, requests=MIXED, layout="LBNHC", cache="auto", heads=(8, 2), dim=64, page=16,
                 dtype=torch.bfloat16, causal=True, backend=RegardBackend, **options):  # fmt: skip
        self.device, self.heads, self.dim, self.page, self.dtype = device, heads, dim, page, dtype
        self.causal, self.options, self.fp8 = causal, options, FP8.get(cache)
        self.impl = backend.get_impl_cls()(heads[0], dim, 0.2, heads[1], kv_cache_dtype=cache, **options)
        # They are no powers of two, and are there beside a 16-bit cache too, which must ignore them.
        self.scales = torch.tensor([0.037, 0.021], device=device)
        self.layer = SimpleNamespace(_k_scale=self.scales[0], _v_scale=self.scales[1])
        self.memory = torch.empty_permuted(
            (3, PAGES, heads[1], page, 2 * dim),
            KVCacheLayout[layout].stride_order,
            dtype=torch.uint8 if self.fp8 else dtype,
            device=device,
        )
        self.cache = self.memory[1]
        tokens = sum(queries for queries, _ in requests) + PADDING
        self.q = torch.randn(tokens, 3 * heads[0], dim, dtype=dtype, device=device)[:, : heads[0]]  # of a fused QKV
        self.o = torch.empty(self.q.shape, dtype=dtype, device=device)
        self.offsets = torch.zeros(len(requests) + 1, dtype=torch.int32, device=device)
        self.lengths = self.offsets.new_zeros(len(requests))
        self.table = self.offsets.new_zeros(len(requests) + 2, PAGES)  # vLLM's may have spare rows
        self.fill(requests)
        spec = AttentionSpec(block_size=page, num_kv_heads=heads[1], head_size=dim, dtype=self.cache.dtype)
        self.builder = backend.get_builder_cls()(spec, ["layer"], None, torch.device(device))
        self.common = CommonAttentionMetadata(
            query_start_loc=self.offsets,
            query_start_loc_cpu=self.offsets.cpu(),
            seq_lens=self.lengths,
            seq_lens_cpu_upper_bound=self.lengths.cpu(),
            num_reqs=len(requests),
            num_actual_tokens=tokens - PADDING,
            max_query_len=max(requests)[0],
            max_seq_len=max(keys for _, keys in requests),
            block_table_tensor=self.table,
            slot_mapping=None,
            causal=causal,
        )
        self.metadata = self.builder.build(0, self.common)

    def fill(self, requests):
        """Makes it another batch, in the same memory. Page 0 is vLLM's null page."""
        self.requests, self.kv = requests, []
        self.memory.fill_(0x7F if self.fp8 else torch.nan)
        self.o.fill_(torch.nan)
        self.table.zero_()
        self.offsets.copy_(torch.tensor([0, *itertools.accumulate(queries for queries, _ in requests)]))
        self.lengths.copy_(torch.tensor([keys for _, keys in requests]))
        free = torch.randperm(PAGES - 1) + 1
        for row, (_, keys) in zip(self.table, requests, strict=False):
            pages, free = free.tensor_split([-(-keys // self.page)])
            row[: len(pages)] = pages
            slots = (pages[:, None] * self.page + torch.arange(self.page)).flatten()[:keys]
            kv = torch.randn(2, keys + 1, self.heads[1], self.dim, dtype=self.dtype, device=self.device)
            slots = torch.cat([slots, torch.tensor([-1])]).to(self.device)
            self.impl.do_kv_cache_update(self.layer, *kv, self.cache, slots)
            if self.fp8:
                scales = self.scales[:, None, None, None]
                kv = (kv.float() / scales).to(self.fp8).double() * scales
            self.kv.append(kv[:, :keys].double().cpu())

    def run(self):
        assert self.impl.forward(self.layer, self.q, None, None, self.cache, self.metadata, self.o) is self.o
        return self.o

    def formula(self, dtype, chunk):
        o, first, get = torch.zeros(self.o.shape, dtype=torch.float64), 0, self.options.get
        for (queries, keys), kv in zip(self.requests, self.kv, strict=True):
            k, v = kv.to(dtype).repeat_interleave(self.heads[0] // self.heads[1], 2)
            scores = 0.2 * torch.einsum("qhd,khd->hqk", self.q[first : first + queries].cpu().to(dtype), k)
            i, j = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
            if cap := get("logits_soft_cap"):
                scores = cap * (scores / cap).tanh()
            if slopes := get("alibi_slopes"):
                scores -= (torch.tensor(slopes)[:, None, None] * (i - j).abs()).to(dtype)
            hidden = (
                ((i - j).abs() >= get("sliding_window", keys)) | (self.causal & (j > i)) | (i // chunk != j // chunk)
            )
            sinks = get("sinks", torch.full(self.heads[:1], -torch.inf)).cpu().to(dtype)
            scores = torch.cat([scores.masked_fill(hidden, -torch.inf), sinks[:, None, None].expand(-1, queries, 1)], 2)
            o[first : first + queries] = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], v)
            first += queries
        return o

    def check(self, chunk=2**30):
        """The accuracy rule, and zeros in the padding."""
        exact, unfused, o = self.formula(torch.float64, chunk), self.formula(self.dtype, chunk), self.o.double().cpu()
        allowed = 2 * (unfused - exact).abs().max() + torch.finfo(self.dtype).eps * exact.abs().max().clamp(min=1)
        assert (o - exact).abs().max() <= allowed
        assert not o[sum(queries for queries, _ in self.requests) :].any()


def check(device, **settings):
    step = Step(device, **settings)
    step.run()
    step.check()


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("layout", KVCacheLayout.__members__)
def test_each_order_of_strides(device, layout, cache):
    check(device, layout=layout, cache=cache)


SLOPES = [2.0**-i for i in range(1, 9)]
CASES = {
    "window": {"sliding_window": 20},
    "window-of-one": {"sliding_window": 1},
    "softcap": {"logits_soft_cap": 1.5},
    "softcap-of-zero": {"logits_soft_cap": 0.0},
    "alibi": {"alibi_slopes": SLOPES},
    "e4m3": {"cache": "fp8_e4m3", "sliding_window": 50, "logits_soft_cap": 1.5, "alibi_slopes": SLOPES},
    "e5m2": {"cache": "fp8_e5m2"},
    "fp16": {"dtype": torch.float16, "cache": "float16"},
    "named-bf16": {"cache": "bfloat16"},
    "not-causal": {"causal": False},
    "not-causal-window": {"causal": False, "sliding_window": 9},
    "long-window-cut-in-splits": {"requests": [(300, 4096)], "heads": (1, 1), "causal": False, "sliding_window": 334},
    "decodes": {"requests": [(1, 700), (1, 1), (1, 16), (1, 17), (0, 0), (0, 0)]},
    "no-requests": {"requests": [(0, 0), (0, 0)]},
    "group-of-12": {"heads": (12, 1), "dim": 40},
    "pages-of-1": {"page": 1},
    "pages-of-48": {"page": 48},
    "dim-256": {"dim": 256, "heads": (2, 2), "page": 64},
}


@pytest.mark.parametrize("name", CASES)
def test_a_case(device, name):
    check(device, **CASES[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks_are_read_at_each_step(device, dtype):
    """vLLM loads them after it has made the layer, and leaves -inf in a head that only pads."""
    sinks = torch.nn.Parameter(torch.full((8,), -torch.inf, dtype=dtype, device=device), requires_grad=False)
    step = Step(device, sinks=sinks, sliding_window=20)
    for _ in range(2):
        sinks[:7].normal_(3, 1)
        step.run()
        step.check()


def test_pages_that_left_the_window_are_not_used(device):
    step = Step(device, sliding_window=20)
    for row, (queries, keys) in zip(step.table, MIXED, strict=False):
        row[: max(keys - queries - 19, 0) // 16] = 0
    step.cache[0] = 1e4
    step.run()
    step.check()


def test_attention_within_chunks(device):
    """vLLM serves Llama 4's by wrapping the builder."""
    step = Step(device, requests=MIXED[:-1], backend=create_chunked_local_attention_backend(RegardBackend, 32))
    step.run()
    step.check(chunk=32)


LATER_BATCHES = [(1, 30)] * 5, [(60, 900), *[(0, 0)] * 4], [(2, 2), (3, 200), (20, 21), (0, 0), (0, 0)]


@pytest.mark.parametrize("hint", [1, 37])
def test_metadata_that_was_built_once_serves_other_batches(device, hint):
    """As in a graph's replay, a drafter's next step, and drafts that were trimmed on the device."""
    step = Step(device)
    step.metadata = step.builder.build_for_cudagraph_capture(step.common.replace(max_query_len=hint))
    for requests in LATER_BATCHES:
        step.fill(requests)
        step.builder.update_draft_decode_metadata(step.metadata)
        step.run()
        step.check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["window", "e4m3"])
def test_a_graph_replays_other_batches(name):
    step = Step("cuda", sinks=torch.randn(8, device="cuda").bfloat16(), **CASES[name])
    step.impl.forward(step.layer, step.q, None, None, None, None, step.o)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step.run()
    for requests in LATER_BATCHES:
        step.fill(requests)
        graph.replay()
        step.check()


def test_a_step_makes_only_views_of_vllms_tensors(device):
    """So it copies nothing, and reads nothing on the host."""
    step, operators = Step(device, **CASES["e4m3"]), []
    step.run()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    with Recorder():
        step.metadata = step.builder.build(0, step.common)
        step.run()
    assert [x for x in operators if not x.is_view] == [torch.ops.regard.attention_into.default]
    step.check()


def test_a_run_that_measures_memory_gives_zeros(device):
    step = Step(device)
    assert not step.impl.forward(step.layer, step.q, None, None, torch.tensor([]), None, step.o).any()


def test_a_request_has_the_same_bits_alone_and_in_a_batch(device, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    flags, attention = [], regard.attention
    monkeypatch.setattr(regard, "attention", lambda *x, **y: flags.append(y["batch_invariant"]) or attention(*x, **y))
    step = Step(device, requests=[(1, 2000), (40, 40), (1, 900), (3, 3)])
    together = step.run().clone()
    step.check()
    for index, (begin, end) in enumerate(itertools.pairwise(step.offsets.tolist())):
        alone = step.common.replace(
            query_start_loc=step.offsets[index : index + 2] - begin,
            seq_lens=step.lengths[index:],
            block_table_tensor=step.table[index:],
            num_reqs=1,
            max_query_len=end - begin,
        )
        q, metadata = step.q[begin:end], step.builder.build(0, alone)
        o = step.impl.forward(step.layer, q, None, None, step.cache, metadata, q.new_empty(q.shape))
        assert torch.equal(o, together[begin:end])
    assert flags == [True] * 5


def test_a_token_has_the_same_bits_in_a_later_chunk_and_in_a_decode(simulated_gpu, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    step = Step("cpu", requests=[(150, 150)], sliding_window=70)
    whole = step.run().clone()
    for begin, end in (37, 120), (149, 150):
        chunk = step.common.replace(
            query_start_loc=step.offsets.new_tensor([0, end - begin]),
            seq_lens=step.lengths.new_tensor([end]),
            max_query_len=end - begin,
        )
        q, metadata = step.q[begin:end], step.builder.build(0, chunk)
        o = step.impl.forward(step.layer, q, None, None, step.cache, metadata, q.new_empty(q.shape))
        assert torch.equal(o, whole[begin:end])


def test_the_stride_of_a_single_head_is_ignored(device):
    """With one KV head a rank, vLLM's view may give that axis any stride."""
    step = Step(device, heads=(4, 1))
    step.cache = step.cache.as_strided(step.cache.shape, (step.cache.stride(0), 1, *step.cache.stride()[2:]))
    step.run()
    step.check()


def test_the_simulator_is_held_to_a_gpus_rules(simulated_gpu):
    with pytest.raises(NotImplementedError, match="f32"):
        Step("cpu", dtype=torch.float32).run()
