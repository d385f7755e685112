"""regard_merge on every device, and regard.merge."""

import ctypes
import functools
import os
import random
from unittest import mock

import pytest
import torch

import regard
from tests.engines.support import over_backends
from tests.harness import binding
from tests.harness.case import View
from tests.harness.layout import ITEM_BYTES, place, point_at_tensors
from tests.harness.memory import Buffer
from tests.harness.random_cases import draw_view
from tests.integrations.support import on_devices
from tests.sim import simulator

BACKENDS = ("cpu-plain", "gpu-mma", "sim-mma-80")
DTYPES = ("f32", "f16", "bf16")


def formula(o_a, lse_a, o_b, lse_b):
    """In float64. The lses must broadcast against the os."""
    lses = [torch.where(lse.isinf(), -torch.inf, lse.double()) for lse in (lse_a, lse_b)]
    total = torch.logaddexp(*lses)
    terms = [torch.where(lse.isinf(), 0, (lse - total).exp() * o) for o, lse in zip((o_a, o_b), lses, strict=True)]
    return sum(terms), total


class Merge:
    """One call of the C function, with guarded buffers. `aliases` makes an output one of the inputs."""

    def __init__(self, backend, shape=(2, 3, 2, 8), dtypes=("bf16",) * 3, views=None, aliases=None):
        self.backend, self.places = backend, {}
        for suffix, dtype in zip(("_a", "_b", ""), dtypes, strict=True):
            lse_type = "f64" if dtype == "f64" else "f32"
            for name, kind, sizes in ((f"o{suffix}", dtype, shape), (f"lse{suffix}", lse_type, (*shape[:3], 1))):
                self.places[name] = place(name, kind, sizes, (views or {}).get(name, View()))
        self.places |= {output: self.places[name] for output, name in (aliases or {}).items()}
        self.buffers = {at.buffer: Buffer(at.end_byte, backend.device) for at in self.places.values()}
        self.tensors = {name: self.buffers[at.buffer].view(at) for name, at in self.places.items()}
        sizes = dict(zip(("batch", "seq_q", "heads_q", "dim_v"), shape, strict=True))
        addresses = {name: buffer.address for name, buffer in self.buffers.items()}
        self.args = point_at_tensors(
            binding.MergeArgs(device_type=backend.device_type, **sizes), self.places, addresses
        )
        for name in ("o_a", "lse_a", "o_b", "lse_b"):
            self.tensors[name].normal_(0, 3)

    def call(self):
        self.args.run.stream = self.backend.stream()
        with mock.patch.dict(os.environ, simulator.environment() if self.backend.marker == "sim" else {}):
            self.backend.library.call("merge", ctypes.byref(self.args))

    def check(self):
        expected = formula(*(self.tensors[name] for name in ("o_a", "lse_a", "o_b", "lse_b")))
        for buffer in self.buffers.values():
            buffer.remember()
        assert self.backend.watch(self.call, self.buffers, 0) == []
        for name, exact in zip(("o", "lse"), expected, strict=True):
            if getattr(self.args, name).data:
                got = self.tensors[name]
                eps = torch.finfo(got.dtype).eps
                least = 1e-13 if got.dtype == torch.float64 else 1e-5
                torch.testing.assert_close(got.double(), exact.expand(got.shape), rtol=eps, atol=least, equal_nan=True)
                self.buffers[self.places[name].buffer].allow(self.places[name])
        assert not any(buffer.changed() for buffer in self.buffers.values())


@over_backends("seed", lambda backend: [(seed,) for seed in range(30)], BACKENDS)
def test_random(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dim = rng.choice((1, 3, 4, 8, 20, 64, 65, 128, 192, 300, 576))
    shape = (rng.randint(1, 3), rng.randint(1, 9 if backend.marker == "sim" else 300), rng.randint(1, 5), dim)
    dtypes = ("f64",) * 3 if seed % 8 == 0 and not backend.marker else [rng.choice(DTYPES) for _ in range(3)]
    names = ("o_a", "lse_a", "o_b", "lse_b", "o", "lse")
    views = {name: draw_view(rng, True, False) for name in names if rng.random() < 0.4}
    aliases = {name: f"{name}_{rng.choice('ab')}" for name in ("o", "lse") if rng.random() < 0.4}
    merge = Merge(backend, shape, dtypes, views, aliases)
    for part in "ab":
        lse = merge.tensors[f"lse_{part}"]
        empty = torch.rand_like(lse) < 0.2
        lse.masked_fill_(empty, rng.choice((-torch.inf, torch.inf)))
        merge.tensors[f"o_{part}"].masked_fill_(empty, torch.nan)
    if "lse" not in aliases and seed % 3 == 0:
        merge.args.lse = binding.Tensor()
    merge.check()


@over_backends(prefixes=BACKENDS)
def test_extreme_rows(backend):
    lowest = torch.finfo(torch.float32).min
    pairs = [(1e11, 1e11 + 8192), (-2.5e5, -2.5e5), (3e38, lowest), (lowest, -torch.inf), (torch.nan, 0), (0, -300)]
    merge = Merge(backend, (1, len(pairs), 1, 8))
    for name, values in zip(("lse_a", "lse_b"), zip(*pairs, strict=True), strict=True):
        merge.tensors[name].view(-1).copy_(torch.tensor(values))
    merge.tensors["o_b"][0, -1, 0, 2] = torch.nan
    merge.check()
    assert merge.tensors["o"][0, -2].isnan().all() and merge.tensors["o"][0, -1].isnan().sum() == 1


@over_backends(prefixes=BACKENDS)
def test_no_rows(backend):
    Merge(backend, (0, 3, 2, 8)).check()


def shifted(args, name):
    args.o = getattr(args, name)
    args.o.data += ITEM_BYTES["bf16"]


BAD_CALLS = {
    "heads_q is 0": lambda args: setattr(args, "heads_q", 0),
    "device_type is 7": lambda args: setattr(args, "device_type", 7),
    "size is 8": lambda args: setattr(args, "size", 8),
    "o_b.dtype is e4m3": lambda args: setattr(args.o_b, "dtype", binding.DTYPES["e4m3"]),
    "o_b.dtype is f64": lambda args: setattr(args.o_b, "dtype", binding.DTYPES["f64"]),
    "lse_a.dtype is bf16": lambda args: setattr(args.lse_a, "dtype", binding.DTYPES["bf16"]),
    "lse_b.dtype is absent": lambda args: setattr(args, "lse_b", binding.Tensor()),
    "o_a.data is NULL": lambda args: setattr(args.o_a, "data", None),
    "o overlaps itself": lambda args: setattr(args.o, "token_stride", 0),
    "o_a at .* overlaps o at": functools.partial(shifted, name="o_a"),
}


@over_backends("words", lambda backend: [(words,) for words in BAD_CALLS], "cpu-plain")
def test_a_bad_call_is_named_and_writes_nothing(backend, words):
    merge = Merge(backend)
    BAD_CALLS[words](merge.args)
    for buffer in merge.buffers.values():
        buffer.remember()
    with pytest.raises(binding.RegardError, match=words) as error:
        merge.call()
    assert error.value.status == binding.INVALID
    assert not any(buffer.changed() for buffer in merge.buffers.values())


# ---- Python ----


def parts(device="cpu", dtype=torch.float32, lead=(2,), grad=False):
    lse_type = torch.promote_types(dtype, torch.float32)
    sizes = [((*lead, 5, 3, 8), dtype), ((*lead, 3, 5), lse_type)] * 2
    return [torch.randn(size, dtype=kind, device=device, requires_grad=grad) for size, kind in sizes]


def python_formula(o_a, lse_a, o_b, lse_b):
    o, lse = formula(o_a, lse_a.mT[..., None], o_b, lse_b.mT[..., None])
    return o.to(o_a.dtype), lse[..., 0].mT.to(lse_a.dtype)


@on_devices
def test_merging_two_halves_of_the_keys_gives_the_whole_and_its_gradients(device):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 5e-3)
    torch.manual_seed(0)
    inputs = q, k, v = [torch.randn(2, 40, 4, 64, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
    whole = regard.attention(q, k, v, causal=True, return_lse=True)
    early = regard.attention(q, k[:, :25], v[:, :25], causal=True, align="top_left", return_lse=True)
    late = regard.attention(q, k[:, 25:], v[:, 25:], causal=True, return_lse=True)  # its first rows see no key
    merged, seeds = regard.merge(*early, *late), [torch.randn_like(x) for x in whole]
    ours, theirs = ((*result, *torch.autograd.grad(result, inputs, seeds)) for result in (merged, whole))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("lead", [(), (2,)])
def test_gradients_against_differences(lead):
    assert torch.autograd.gradcheck(regard.merge, parts(dtype=torch.float64, lead=lead, grad=True))


def test_a_part_that_saw_no_key_gets_no_gradient():
    inputs = o_a, lse_a, o_b, lse_b = parts()
    o_a[0], lse_a[0], o_b[0, 0], lse_b[0, :, 0] = torch.nan, -torch.inf, torch.nan, torch.inf
    o, lse = regard.merge(*(x.requires_grad_() for x in inputs))
    gradients = torch.autograd.grad((o, lse), inputs, (torch.ones_like(o), torch.ones_like(lse)))
    assert all((gradient[0] == 0).all() for gradient in gradients[:2])
    assert (gradients[2][0, 0] == 0).all() and (gradients[2][0, 1:] == 1).all()
    assert (gradients[3][0, :, 0] == 0).all() and (gradients[3][0, :, 1:] == 1).all()


@pytest.mark.parametrize("compiled", [False, True])
@on_devices
def test_accumulating_in_place(device, compiled):
    def accumulate(o, lse, *part):
        return regard.merge(o, lse, *part, out=(o, lse))

    o, lse, *part = parts(device, torch.bfloat16)
    o = o.float()
    expected = python_formula(o, lse, *part)
    result = (torch.compile(accumulate, backend="aot_eager", fullgraph=True) if compiled else accumulate)(o, lse, *part)
    assert result[0].data_ptr() == o.data_ptr() and o._version > 0
    torch.testing.assert_close((o, lse), expected)


def test_the_operator_passes_opcheck():
    torch.library.opcheck(torch.ops.regard.merge.default, parts(grad=True))
    assert [x.shape for x in regard.merge(*parts("meta"))] == [(2, 5, 3, 8), (2, 3, 5)]


@pytest.mark.parametrize(
    ("index", "change", "words"),
    [
        (0, lambda x: None, "o_a is a <class 'NoneType'>"),
        (0, lambda x: x[0, 0], r"o_a has shape \(3, 8\)"),
        (1, lambda x: x.mT, r"lse_a has shape \(2, 5, 3\), but it must be \(2, 3, 5\)"),
        (2, lambda x: x[:1], "o_b has shape .* o_a's shape"),
        (2, lambda x: x.int(), "o_b has dtype torch.int32"),
        (3, lambda x: x.half(), "lse_b.dtype is f16"),
    ],
)
def test_a_bad_argument_is_named(index, change, words):
    inputs = parts()
    inputs[index] = change(inputs[index])
    with pytest.raises(ValueError, match=words):
        regard.merge(*inputs)


def test_a_bad_out_is_named():
    inputs = parts(grad=True)
    with pytest.raises(ValueError, match="must be a pair of tensors"):
        regard.merge(*inputs, out=inputs[0])
    with pytest.raises(ValueError, match="requires a gradient"):
        regard.merge(*inputs, out=parts()[:2])
    with pytest.raises(ValueError, match=r"out\[0\] has shape"):
        regard.merge(*parts(), out=parts(lead=(3,))[:2])
