"""regard_append on every device. tests/integrations has it under flash_attn_with_kvcache."""

import ctypes
import os
import random
from unittest import mock

import pytest
import torch

from regard import flash_attn
from tests.decode.test_merge import BACKENDS
from tests.engines.spoiling import LARGEST_INT
from tests.engines.support import over_backends
from tests.harness import backends, binding
from tests.harness.case import FP8, View
from tests.harness.layout import place, point_at_tensors
from tests.harness.memory import Buffer, bits
from tests.harness.random_cases import chance, draw_view
from tests.integrations.test_flash_attn import rotated
from tests.sim import simulator

INTERLEAVED, Q_AT_START = 1, 2
OUTPUTS = ("k_cache", "v_cache", "rotated_q", "new_seqlens_kv")


class Append:
    """One random call of the C function, with guarded buffers."""

    def __init__(self, backend, seed, paged=None, turns=None):
        self.backend, rng = backend, random.Random(f"append {seed}")
        torch.manual_seed(seed)
        paged, turns = (chance(rng, 0.6) if given is None else given for given in (paged, turns))
        reals = ("f32", "f16", "bf16", *(() if backend.marker else ("f64",)))
        dtype, dim = rng.choice(reals if turns else reals + FP8), rng.choice((2, 7, 64, 80, 128, 200))
        batch, tokens, heads = (
            rng.randint(2, 4),
            rng.randint(1, 200 if backend.marker == "gpu" else 5),
            rng.randint(1, 3),
        )
        page_size = rng.choice((1, 3, 16)) if paged else tokens + rng.randint(0, 20)
        max_pages = -(-tokens // page_size) + rng.randint(0, 3) if paged else 0
        self.capacity, page_count = page_size * (max_pages or 1), batch * (max_pages or 1) + 1
        sizes = {"batch": batch, "tokens": tokens, "heads_kv": heads, "dim_qk": dim, "dim_v": rng.choice((dim, 1, 40))}
        sizes |= {"max_pages": max_pages, "page_count": page_count, "page_size": page_size, "flags": rng.randrange(4)}
        shapes = {}
        for name, width in ("k", dim), ("v", sizes["dim_v"]):
            shapes[name] = dtype, (batch, tokens, heads, width)
            shapes[f"{name}_cache"] = dtype, (page_count, page_size, heads, width)
        if turns:
            sizes |= {"pairs": rng.choice((dim // 2, rng.randint(1, dim // 2))), "positions": self.capacity + 9}
            shapes |= {name: (rng.choice(reals), (1, sizes["positions"], 1, sizes["pairs"])) for name in ("cos", "sin")}
        if turns and chance(rng, 0.8):
            sizes |= {"seq_q": rng.choice((tokens, rng.randint(1, 9))), "heads_q": heads * rng.randint(1, 3)}
            shapes["q"] = shapes["rotated_q"] = rng.choice(reals), (batch, sizes["seq_q"], sizes["heads_q"], dim)
        views = {name: draw_view(rng, True, False) if chance(rng, 0.4) else View() for name in shapes}
        self.places = {name: place(name, *shapes[name], views[name]) for name in shapes}
        for name in ("seqlens_kv", "new_seqlens_kv", *(["first_positions"] if turns and chance(rng, 0.5) else [])):
            self.places[name] = place(name, "i32", (1, 1, 1, batch), View())
        if paged:
            self.places["page_table"] = place(
                "page_table", "i32", (batch, 1, 1, max_pages), View(gap=rng.choice((0, 3)))
            )
            sizes["page_table_stride"] = self.places["page_table"].strides[0]

        self.buffers = {name: Buffer(at.end_byte, backend.device) for name, at in self.places.items()}
        self.tensors = {name: self.buffers[name].view(at) for name, at in self.places.items()}
        addresses = {name: buffer.address for name, buffer in self.buffers.items()}
        self.args = point_at_tensors(
            binding.AppendArgs(device_type=backend.device_type, **sizes), self.places, addresses
        )
        for name in shapes:
            self.tensors[name].copy_(torch.randn(self.tensors[name].shape))
        for name in self.tensors.keys() & {"seqlens_kv", "first_positions"}:
            self.tensors[name].random_(0, self.capacity - tokens + 1)
        if paged:
            self.tensors["page_table"].copy_(torch.randperm(page_count)[1:].view(batch, 1, 1, -1))

    def call(self):
        self.args.run.stream = self.backend.stream()
        with mock.patch.dict(os.environ, simulator.environment() if self.backend.marker == "sim" else {}):
            self.backend.library.call("append", ctypes.byref(self.args))

    def expect(self, skipped):
        x, args = {name: tensor.cpu().double() for name, tensor in self.tensors.items()}, self.args

        def turned(rows, positions):
            if not args.pairs:
                return rows
            return rotated(rows, x["cos"][0, :, 0], x["sin"][0, :, 0], positions, args.flags & INTERLEAVED)

        x["new_seqlens_kv"] = x["seqlens_kv"] + args.tokens
        for b in set(range(args.batch)) - set(skipped):
            length, first = (
                int(x.get(name, x["seqlens_kv"])[0, 0, 0, b]) for name in ("seqlens_kv", "first_positions")
            )
            keys = torch.arange(length, length + args.tokens)
            pages = x["page_table"][b, 0, 0, keys // args.page_size].long() if args.max_pages else keys * 0 + b
            good = (pages >= 0) & (pages < args.page_count)
            at = pages[good], keys[good] % args.page_size
            x["k_cache"][at], x["v_cache"][at] = turned(x["k"][b], keys - length + first)[good], x["v"][b][good]
            if args.heads_q:
                x["rotated_q"][b] = turned(x["q"][b], first + torch.arange(args.seq_q) * (not args.flags & Q_AT_START))
        return x

    def check(self, skipped=None):
        """`skipped` has the new length of each sequence that must not be written."""
        expected, names = self.expect(skipped or {}), [name for name in OUTPUTS if name in self.tensors]
        for buffer in self.buffers.values():
            buffer.remember()
        assert self.backend.watch(self.call, self.buffers, 0) == []
        for b, length in (skipped or {}).items():
            expected["new_seqlens_kv"][..., b] = length
            if self.args.heads_q:
                expected["rotated_q"][b] = self.tensors["rotated_q"][b]
        for name in names:
            got = self.tensors[name]
            is_turned = self.args.pairs and name in ("k_cache", "rotated_q")
            eps, least = (torch.finfo(got.dtype).eps, 1e-6) if is_turned else (0, 0)
            torch.testing.assert_close(got.cpu().double(), expected[name], rtol=eps, atol=least)
            self.buffers[name].allow(self.places[name])
        assert not any(buffer.changed() for buffer in self.buffers.values())


@over_backends("seed", lambda backend: [(seed,) for seed in range(30)], BACKENDS)
def test_random(backend, seed):
    Append(backend, seed).check()


@over_backends("seed", lambda backend: [(seed,) for seed in range(4)], BACKENDS)
def test_a_bad_length_is_skipped_and_stays_bad(backend, seed):
    append = Append(backend, seed)
    last = append.capacity - append.args.tokens
    for length, new in (-1, -1), (-(2**31), -(2**31)), (LARGEST_INT, LARGEST_INT), (last + 1, append.capacity + 1):
        append.tensors["seqlens_kv"][..., 1] = length
        append.check({1: new})


@over_backends("page", lambda backend: [(-1,), (LARGEST_INT,)], BACKENDS)
def test_a_bad_page_is_skipped(backend, page):
    append = Append(backend, 0, paged=True)
    append.tensors["page_table"][0] = page
    append.check()


@over_backends(prefixes=BACKENDS)
def test_a_position_outside_the_angles_makes_the_length_bad(backend):
    append = next(x for seed in range(99) if "first_positions" in (x := Append(backend, seed, turns=True)).tensors)
    for position in -1, append.args.positions - append.args.tokens + 1, LARGEST_INT:
        append.tensors["first_positions"][..., 0] = position
        append.check({0: -1})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: setattr(a, "pairs", a.dim_qk), "pairs is .*; it must be at most half of dim_qk"),
        (lambda a: setattr(a, "flags", 4), "flags is 0x4"),
        (lambda a: setattr(a, "page_count", 1), "without page_table it must be at least batch"),
        (lambda a: setattr(a, "max_pages", 1), "page_table is NULL"),
        (lambda a: setattr(a, "seqlens_kv", None), "seqlens_kv.data is NULL"),
        (lambda a: setattr(a, "new_seqlens_kv", a.seqlens_kv), "new_seqlens_kv at .* overlaps seqlens_kv"),
        (lambda a: setattr(a.k, "dtype", binding.DTYPES["e4m3"]), "k.dtype is e4m3"),
        (lambda a: setattr(a.v_cache, "dtype", binding.DTYPES["e5m2"]), "v_cache.dtype is e5m2"),
        (lambda a: setattr(a, "sin", binding.Tensor()), "sin.dtype is absent"),
        (lambda a: setattr(a.k_cache, "batch_stride", 0), "k_cache overlaps itself"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, words):
    append = Append(backends.BACKENDS["cpu-plain"], 0, paged=False, turns=True)
    before = bits(append.tensors["k_cache"]).clone()
    change(append.args)
    with pytest.raises(binding.RegardError, match=words):
        append.call()
    assert torch.equal(bits(append.tensors["k_cache"]), before)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@torch.no_grad()
def test_a_compiled_step_appends_with_one_operator(backend):
    q, k, v = torch.randn(3, 2, 3, 2, 16)
    cos, sin = torch.randn(2, 20, 4)
    lengths, caches, graphs = torch.tensor([5, 0], dtype=torch.int32), torch.randn(2, 2, 20, 2, 16), []

    def compiler(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def step(function):
        k_cache, v_cache = (cache.clone() for cache in caches)
        return function(q, k_cache, v_cache, k, v, cos, sin, lengths, causal=True), k_cache, v_cache

    torch.compiler.reset()
    compiled = torch.compile(flash_attn.flash_attn_with_kvcache, backend=compiler, fullgraph=True)
    torch.testing.assert_close(step(compiled), step(flash_attn.flash_attn_with_kvcache), rtol=0, atol=0)
    assert [name for name in graphs[0] if name.startswith("regard.")] == [
        "regard.append.default",
        "regard.attention.default",
    ]
