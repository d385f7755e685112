"""What the peers are asked, without a GPU. torch's run on the CPU, and the others have stand-ins that use Regard."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import regard
from bench import problem as problems
from bench.cudnn_peer import Graph, graph_tensors, intervals
from bench.flash_peers import FlashAttention2, FlashAttention4, FlashInfer
from bench.peers import PEERS, choose_peers
from bench.problem import Problem
from bench.shapes import MASKS, SCORES, read_shapes
from bench.torch_peers import Flex, Sdpa, block_mask
from tests.bench.rows import BIASED, DENSE, FP8, MIXED, MLA, PACKED, PADDED, PAGED, SCORED, SQUARE

DECODE = replace(PAGED, name="decode", seq_q=1, lengths_kv=(56, 32))


def by_name(shape):
    return shape.name


def with_pattern(pattern):
    numbers = {"video_tiles": (2, 4, 4), "chosen_blocks": (8, 2)}.get(pattern, (7, 3, 4)[: (MASKS | SCORES)[pattern]])
    return replace(SQUARE, name=pattern, pattern=pattern, numbers=numbers)


def error(contender, shape, pass_):
    problem = Problem(shape, "cpu")
    return problem.error(pass_, contender.bind(problem, pass_).run())


def torch_errors():
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    problems.FORMULA_ROWS = 20
    shapes = [replace(SQUARE, window_right=0), PADDED, BIASED, SCORED, with_pattern("forgetting")]
    errors = {(shape.name, pass_): error(Sdpa(), shape, pass_) for shape in shapes for pass_ in ("fwd", "bwd")}
    return errors | {pattern: error(Flex(), with_pattern(pattern), "fwd") for pattern in MASKS | SCORES}


def test_torch_agrees_with_the_formula_on_every_pattern():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # a backward forbids later forks
        errors = pool.submit(torch_errors).result()
    assert max(errors.values()) < 0.015, errors


@pytest.mark.parametrize("shape", [DENSE, PACKED, replace(DENSE, name="long", seq_q=90)], ids=by_name)
def test_the_formula_is_the_same_in_any_number_of_steps(monkeypatch, shape):
    whole = Problem(shape, "cpu")._formula
    monkeypatch.setattr(problems, "FORMULA_ROWS", 4)
    torch.testing.assert_close(Problem(shape, "cpu")._formula, whole)


@pytest.mark.parametrize("pattern", MASKS)
def test_intervals_and_blocks_say_what_the_mask_does(pattern):
    problem = Problem(with_pattern(pattern), "cpu")
    passed = (intervals(problem.seen[0])[..., None] <= torch.arange(48)).sum(1)
    assert torch.equal(passed % 2 == 0, problem.seen[0])
    touched = torch.nn.functional.max_pool2d(problem.seen.float(), 4)
    assert torch.equal(block_mask(problem, 4).to_dense().float(), touched)


@pytest.mark.parametrize("shape", [DENSE, PACKED], ids=by_name)
def test_flash_attention_2_calls_fit_the_operators(shape):
    problem = Problem(shape, "cpu")
    for name, tensor in vars(problem).items():
        if isinstance(tensor, torch.Tensor):
            setattr(problem, name, tensor.to("meta"))
    gradients = FlashAttention2().bind(problem, "bwd-det").run()
    assert [tensor.shape for tensor in gradients] == [problem.q.shape, problem.k.shape, problem.v.shape]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("shape", [DENSE, PACKED, PAGED, MIXED, replace(SQUARE, window_right=0)], ids=by_name)
def test_flash_attention_4_is_asked_the_rows_question(monkeypatch, shape):
    def dense(q, k, v, causal=False, window_size=None, deterministic=False, **options):
        return regard.attention(q, k, v, causal=causal, window=window_size, **options), None

    def varlen(*inputs, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, num_splits=1, **options):
        if options["cu_seqlens_q"] is None:
            del options["max_seqlen_q"]
        return dense(*inputs, cu_seqlens_kv=cu_seqlens_k, seqlens_kv=seqused_k, **options)

    cute = SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", cute)
    assert error(FlashAttention4(), shape, "fwd") < 0.015


class Prefill:
    def __init__(self, workspace, *_, **__):
        pass

    def plan(self, starts, page_starts, ids, last, heads_q, heads_kv, dim, page_size, causal, window_left, **_):
        table = torch.nn.utils.rnn.pad_sequence(ids.split(page_starts.diff().tolist()), batch_first=True)
        self.options = {"cu_seqlens_q": starts, "page_table": table, "causal": causal}
        self.options["seqlens_kv"] = (page_starts.diff() - 1) * page_size + last
        self.options["window"] = None if window_left < 0 else window_left, None

    def run(self, q, cache):
        return regard.attention(q, *cache, **self.options)


class Decode(Prefill):
    def plan(self, page_starts, *others, **options):
        super().plan(torch.arange(len(page_starts)).int(), page_starts, *others, causal=False, **options)


class Latent(Prefill):
    def plan(self, starts, page_starts, ids, used, heads, latent, rotary, page_size, causal, scale, *_):
        super().plan(starts, page_starts, ids, 0, heads, 1, latent + rotary, page_size, causal, -1)
        self.options |= {"seqlens_kv": used, "scale": scale}

    def run(self, q, q_rotary, k, k_rotary):
        return super().run(torch.cat([q, q_rotary], -1), (torch.cat([k, k_rotary], -1)[:, :, None], k[:, :, None]))


@pytest.mark.parametrize("shape", [PAGED, DECODE, MIXED, MLA], ids=by_name)
def test_flashinfer_is_asked_the_rows_question(monkeypatch, shape):
    module = SimpleNamespace(BatchPrefillWithPagedKVCacheWrapper=Prefill, BatchDecodeWithPagedKVCacheWrapper=Decode)
    module.mla = SimpleNamespace(BatchMLAPagedAttentionWrapper=Latent)
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setattr("bench.flash_peers.FLASHINFER_WORKSPACE", 1)
    assert error(FlashInfer(), shape, "fwd") < 0.015


def test_cudnn_validates_every_rows_graph():
    frontend = pytest.importorskip("cudnn", reason="nvidia-cudnn-frontend is not installed")
    for shape in read_shapes():
        if shape.pattern or shape.dtype == "fp32" or shape.dim_qk > 256:
            continue
        small = (MIXED if shape.lengths else PAGED) if shape.page_size else PACKED if shape.lengths else DENSE
        for pass_ in shape.passes:
            filled = graph_tensors(Problem(FP8 if shape.fp8 else small, "cpu"), pass_)
            assert set(Graph(frontend, shape, pass_, False, handle=0, sm_version=90).nodes) <= set(filled)


def test_a_peer_is_found_without_being_imported(monkeypatch, tmp_path):
    (tmp_path / "cutlass.py").touch()
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("raise SystemExit")
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"the module flash_attn\.cute is not installed"):
        choose_peers(["fa4"])
    (tmp_path / "flash_attn" / "cute.py").touch()
    monkeypatch.syspath_prepend(tmp_path)  # forgets what the folders held
    assert choose_peers(["fa2", "fa4"]) == ["fa4", "fa2"]


@pytest.mark.parametrize("name", PEERS)
def test_every_peer_names_its_class(monkeypatch, name):
    for module in ("flash_attn.cute", "flash_attn_3._C", "cudnn"):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(create_handle=int))
    with pytest.raises(NotImplementedError):
        PEERS[name].make().bind(Problem(replace(DENSE, dtype="fp32"), "cpu"), "fwd")
