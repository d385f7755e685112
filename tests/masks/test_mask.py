"""regard.Mask: what it keeps, what it refuses, and what it says of itself."""

import copy
import ctypes
import random
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import regard
from regard import Mask
from regard._mask.size import Shape, mask_bytes
from tests.harness import binding, functions
from tests.masks.support import assert_attends, causal, check, documents, inputs, pairs_of, shown_by


def sources():
    """Of each kind: a tensor that it is built from, and the build."""
    ids, seen = torch.arange(150) // 40, torch.rand(1, 1, 150, 150) < 0.5
    begin, chosen = torch.randint(100, (1, 1, 150, 2)), torch.randint(10, (1, 1, 10, 3))
    return {
        "function": (ids, lambda: Mask.from_function(documents(ids), None, None, 150, 150)),
        "derived": (ids, lambda: Mask.from_function(lambda b, h, q, k: (ids + 1)[q] > ids.byte()[k], 1, 1, 150, 150)),
        "dense": (seen, lambda: Mask.from_dense(seen)),
        "intervals": (begin, lambda: Mask.from_intervals(begin, torch.full_like(begin, 120), 150)),
        "blocks": (chosen, lambda: Mask.from_blocks(chosen, (16, 16), 150, 150)),
    }


@pytest.mark.parametrize("engine", ["cpu", "reference"])
@pytest.mark.parametrize("kind", sources())
def test_a_changed_source_counts_only_after_an_update(kind, engine):
    (source, build), (q, k, v) = sources()[kind], inputs(2, 150, 150)
    mask = build()
    before = shown_by(mask)
    source.copy_(source.flip(min(source.ndim - 1, 2)))
    after = shown_by(build())
    assert not torch.equal(before, after)
    check(mask, q, k, v, before, engine=engine)
    address = mask._data.data_ptr()
    check(mask.update(), q, k, v, after, engine=engine)
    assert mask._data.data_ptr() == address


def test_an_update_reads_numbers_and_names_afresh_and_refuses_another_size():
    reach, ids = 5, torch.zeros(100)
    mask = Mask.from_function(lambda b, h, q, k: (q - k).abs() < reach + ids[k], None, None, 100, 100)
    reach = 1
    assert mask.update().density() == 0.01
    ids = torch.zeros(1000)
    with pytest.raises(ValueError, match="build a new mask"):
        mask.update()
    assert mask.density() == 0.01


@pytest.mark.parametrize("how", ["plain", "dropout", "checkpoint", "reentrant", "offloaded"])
def test_a_backward_refuses_a_mask_that_was_updated(how):
    (q, k, v), mask = inputs(1, 70, 70), Mask.from_function(causal, None, None, 70, 70)
    if how in ("checkpoint", "reentrant"):
        o = checkpoint(partial(regard.attention, mask=mask), q, k, v, use_reentrant=how == "reentrant")
    elif how == "offloaded":
        with torch.autograd.graph.save_on_cpu():
            o = regard.attention(q, k, v, mask=mask)
    else:
        o = regard.attention(q, k, v, mask=mask, dropout_p=0.1 * (how == "dropout"))
    o.sum().backward(retain_graph=True)
    mask.update()
    with pytest.raises(RuntimeError, match="the mask was updated after the forward"):
        o.sum().backward()


@pytest.mark.parametrize("inside", [False, True])
def test_a_reentrant_checkpoint_takes_an_update_that_comes_before_its_forward(inside):
    (q, k, v), mask = inputs(1, 70, 70), Mask.from_function(causal, None, None, 70, 70)

    def attend(q):
        return regard.attention(q, k, v, mask=mask.update() if inside else mask)

    for _ in range(2):
        q.grad = None
        mask.update()
        checkpoint(attend, q, use_reentrant=True).sum().backward()
        torch.testing.assert_close(q.grad, torch.autograd.grad(regard.attention(q, k, v, causal=True).sum(), q)[0])


def test_a_backward_outlives_the_mask_and_its_source():
    (q, k, v), ids = inputs(1, 150, 150), torch.arange(150) // 40
    seen = pairs_of(documents(ids), 1, 1, 150, 150)
    o = regard.attention(q, k, v, mask=Mask.from_function(documents(ids), None, None, 150, 150))
    ids.zero_()
    assert_attends(o, q, k, v, seen)


def test_inference_mode_and_copies():
    q, k, v = inputs(1, 70, 70)
    with torch.inference_mode():
        mask = Mask.from_function(causal, None, None, 70, 70).update()
        check(mask, q, k, v, pairs_of(causal, 1, 1, 70, 70))
    check(copy.deepcopy(mask), q, k, v, pairs_of(causal, 1, 1, 70, 70))


def test_one_mask_serves_calls_with_any_band_and_lengths():
    fn = documents(torch.arange(200) % 70 // 30)
    (q, k, v), mask, seen = (
        inputs(2, 200, 200),
        Mask.from_function(fn, None, None, 200, 200),
        pairs_of(fn, 1, 1, 200, 200),
    )
    row, key = torch.arange(200)[:, None], torch.arange(200)
    check(mask, q, k, v, seen & (key <= row), causal=True)
    check(mask, q, k, v, seen & (key >= row - 70) & (key <= row + 3), window=(70, 3))
    used = torch.tensor([130, 65], dtype=torch.int32)
    check(mask, q, k, v, seen & (key <= row + used.view(2, 1, 1, 1) - 200), causal=True, seqlens_kv=used)
    check(mask, q, k, v, seen)


def test_a_mask_of_another_shape_or_type_is_refused():
    q, k, v = inputs(2, 70, 90, heads=4, heads_kv=2)
    for words, shape in (
        ("mask.batch is 3", (3, 4, 70, 90)),
        ("mask.heads is 2", (2, 2, 70, 90)),
        ("mask.seq_q is 1;", (2, 4, 1, 90)),
        ("mask.seq_kv is 89", (2, 4, 70, 89)),
    ):
        for mask in (Mask.from_function(causal, *shape), Mask.from_dense(torch.ones((), dtype=bool).expand(shape))):
            with pytest.raises(ValueError, match=words):
                regard.attention(q, k, v, mask=mask)
    with pytest.raises(ValueError, match=r"must be a regard.Mask; for a tensor"):
        regard.attention(q, k, v, mask=torch.ones(70, 90, dtype=bool))
    with pytest.raises(ValueError, match="mask has device meta, but it must be on q's"):
        regard.explain(q, k, v, mask=Mask.from_function(causal, 2, 4, 70, 90, "meta"))


INTEGERS, BOOLS = torch.zeros(1, 1, 4, 2, dtype=torch.int32), torch.ones(1, 1, 4, 4, dtype=bool)
BAD_SOURCES = {
    "fn is a": lambda: Mask.from_function(BOOLS, 1, 1, 4, 4),
    "heads is 0": lambda: Mask.from_function(causal, 1, 0, 4, 4),
    "seq_q is 4.0": lambda: Mask.from_function(causal, 1, 1, 4.0, 4),
    "seq_kv is -1": lambda: Mask.from_intervals(INTEGERS, INTEGERS, -1),
    "on cpu, but it must be on the mask's device, meta": lambda: Mask.from_function(
        documents(torch.zeros(4)), 1, 1, 4, 4, "meta"
    ),
    "q_offset has shape .2,": lambda: Mask.from_function(causal, None, 1, 4, 4, q_offset=INTEGERS[0, 0, 0]),
    "q_offset has dtype": lambda: Mask.from_function(causal, 1, 1, 4, 4, q_offset=torch.zeros(1)),
    "seen is a": lambda: Mask.from_dense([[True]]),
    "seen has dtype torch.int32": lambda: Mask.from_dense(INTEGERS),
    "seen has shape .4, 4": lambda: Mask.from_dense(BOOLS[0, 0]),
    "end has shape": lambda: Mask.from_intervals(INTEGERS, INTEGERS[..., :1], 4),
    "end has device": lambda: Mask.from_intervals(INTEGERS, INTEGERS.to("meta"), 4),
    "block_size is 64": lambda: Mask.from_blocks(INTEGERS, 64, 4, 4),
    "block_size.1. is 0": lambda: Mask.from_blocks(INTEGERS, (1, 0), 4, 4),
    "need 2 lists": lambda: Mask.from_blocks(INTEGERS, (2, 2), 4, 4),
    "survey.batch is 2": lambda: Mask.from_dense(BOOLS.repeat(2, 1, 1, 1)).draw(batch=2),
    "tile is": lambda: Mask.from_dense(BOOLS).picture(tile=(0, 1)),
}


@pytest.mark.parametrize("words", BAD_SOURCES)
def test_a_bad_argument_is_named(words):
    with pytest.raises(ValueError, match=words):
        BAD_SOURCES[words]()


@pytest.mark.parametrize(("target", "engine"), [(80, "mma"), (90, "hopper"), (100, "mma")])
@pytest.mark.parametrize("rows", [1, 70])
def test_a_gpu_takes_a_mask_in_16_bits_alone(target, engine, rows):
    k, mask = torch.zeros(1, 70, 2, 128, dtype=torch.bfloat16), Mask.from_function(causal, 1, 1, rows, 70)
    route = regard.explain(k[:, :rows], k, k, mask=mask, target=target)
    assert (route.engine, route.backward_engine) == (engine, engine)
    k = k.to(torch.float8_e4m3fn)
    route = regard.explain(k[:, :rows], k, k, mask=mask, target=target)
    assert route.engine is None
    assert ("needs sm_89" if target == 80 else "it does not support mask") in str(route)


def test_bitmaps_set_the_room_and_change_no_result_on_a_cpu():
    (q, k, v), seen = inputs(1, 300, 300), pairs_of(causal, 1, 1, 300, 300)
    usual, small = (Mask.from_function(causal, None, None, 300, 300, bitmaps=count) for count in (None, 2))
    assert usual.nbytes - small.nbytes == (25 - 2) * 1024
    check(small.update(), q, k, v, seen)
    with pytest.raises(ValueError, match="bitmaps is 0, but it must be from 1"):
        Mask.from_intervals(*torch.zeros(2, 1, 1, 5, 1, dtype=torch.int32), 5, bitmaps=0)


def test_it_prints_and_draws_itself():
    mask = Mask.from_function(causal, None, 3, 256, 256)
    assert repr(mask) == "Mask(function, shape=(1, 3, 256, 256), density=0.502, device='cpu')"
    assert mask.draw(size=4).splitlines() == ["▒▒······", "██▒▒····", "████▒▒··", "██████▒▒"]
    assert Mask.from_dense(BOOLS[:, :, :0]).draw() == ""


@pytest.mark.parametrize("tile", [(1, 1), (7, 50), (64, 64), (130, 200)])
def test_a_picture_has_the_share_of_each_tile(tile):
    seen = pairs_of(lambda b, h, q, k: (k <= q + 70 * b) | (k % 50 == h), 2, 2, 300, 333)
    mask = Mask.from_dense(seen)
    expected = torch.nn.functional.avg_pool2d(seen[1].float(), tile, ceil_mode=True)
    torch.testing.assert_close(mask.picture(1, 1, tile), expected[1])
    assert mask.density() == pytest.approx(seen.double().mean().item())


def test_explain_gives_the_visible_share_of_the_computed_pairs():
    (q, k, v), mask = inputs(2, 256, 256), Mask.from_function(documents(torch.arange(256) // 32), None, None, 256, 256)
    route = regard.explain(q, k, v, mask=mask)
    assert (route.engine, route.backward_engine, route.visible_share) == ("cpu", "cpu", 0.5)
    assert "features: mask" in str(route) and str(route).endswith("mask: 50.0% of the computed pairs are visible")
    assert regard.explain(q, k, v, mask=mask, causal=True).visible_share == 33 * 32 / 64**2
    offsets = torch.tensor([0, 32, 96], dtype=torch.int32)
    packed = regard.explain(q[0], k[0], v[0], mask=mask, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    assert packed.visible_share == 3 / 5
    assert regard.explain(q, k, v).visible_share is None


def test_python_and_c_agree_on_the_size():
    rng, library, size = random.Random(0), binding.Library(), ctypes.c_size_t()
    for _ in range(300):
        kind, flags, planes = rng.randint(1, 4), rng.randint(0, 3), (rng.choice((0, 1, 3)), rng.choice((1, 40)))
        rows, keys = (rng.choice((0, 1, 64, 2049, rng.randrange(2**21))) for _ in "qk")
        sizes = (*(n if flags >> i & 1 else 1 for i, n in enumerate(planes)), rows, keys if kind == 2 else 3)
        dtype = torch.bool if kind == 2 else rng.choice((torch.int32, torch.int64))
        array = torch.empty([rng.choice((n, n, min(n, 1))) for n in sizes], dtype=dtype, device="meta").expand(sizes)
        described, shape = functions.describe_array(array), Shape(kind, flags, *planes, rows, keys)
        args = binding.MaskArgs(mask=binding.Mask(None, 0, *shape), block_rows=1, block_keys=1)
        args.seen = args.begin = args.end = args.chosen = described
        args.function = functions.describe(functions.Term("scalar", "bool", constant=1))
        args.function.arrays, args.function.array_count = ctypes.pointer(described), 1
        library.call("mask_size", ctypes.byref(args), ctypes.byref(size))
        assert mask_bytes(shape, [array] * (2 if kind == 3 else 1)) == size.value, (shape, array.stride())
