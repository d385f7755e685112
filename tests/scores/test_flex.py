"""regard.flex against torch's FlexAttention."""

import inspect
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

import regard
from regard import flex
from regard.flex import _block_masks, _built
from tests.masks.support import causal
from tests.scores.support import inputs, normal, plain

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
LISTS = [f"{full}{side}_{part}" for full in ("", "full_") for side in ("kv", "q") for part in ("num_blocks", "indices")]


def heads_first(*args, **kwargs):
    return [x.detach().transpose(1, 2).contiguous() for x in inputs(*args, **kwargs)]


def assert_sees(block_mask, seen, q, k, v):
    expected = plain(*(x.transpose(1, 2) for x in (q, k, v)), None, seen=seen)[0].transpose(1, 2).float()
    torch.testing.assert_close(flex.flex_attention(q, k, v, block_mask=block_mask), expected)


def lower(rows, keys, offset=0):
    return torch.ones(rows, keys, dtype=torch.bool).tril(offset)


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_signatures_are_torchs(name):
    ours, torchs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (flex, theirs)
    )
    assert ours == torchs


def test_groups_a_shared_batch_of_keys_and_the_extra_outputs():
    q, k, _ = heads_first(3, 70, 150, 4, 2)
    k, v = k[:1], normal(1, 2, 150, 8, grad=False)

    def sees(b, h, q, k):
        return (k <= q * (b + 1) + h) & (q != 3)

    def fn(score, b, h, q, k):
        return score * (h + 1) - b * k / 50

    options = {"scale": 0.3, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True, max_scores=True)}
    mask = theirs.create_block_mask(sees, 3, 4, 70, 150, "cpu", (16, 48))
    with mock.patch.object(theirs, "_apply_kernel_options", lambda *_: {"OUTPUT_MAX": True, "OUTPUT_LOGSUMEXP": True}):
        expected = theirs.flex_attention(q, k, v, fn, mask, **options)
    for given in (
        mask,
        flex.create_block_mask(sees, 3, 4, 70, 150, "cpu"),
        regard.Mask.from_function(sees, 3, 4, 70, 150),
    ):
        torch.testing.assert_close(flex.flex_attention(q, k, v, fn, given, **options), expected)
    torch.testing.assert_close(flex.flex_attention(q, k, v, fn, mask, 0.3, True, True)[1], expected[1].lse)


@pytest.mark.parametrize(("lengths", "size"), [((256, 384), 128), ((100, 130), (32, 16))])
def test_the_lists_are_torchs(lengths, size):
    def sees(b, h, q, k):
        return k <= q + 40 * b

    ours, torchs = (module.create_block_mask(sees, 2, 3, *lengths, "cpu", size) for module in (flex, theirs))
    assert ours.shape == torchs.shape and ours.BLOCK_SIZE == torchs.BLOCK_SIZE
    assert all(torch.equal(getattr(ours, name), getattr(torchs, name)) for name in LISTS)
    assert ours.sparsity() == torchs.sparsity()


def test_lists_that_were_changed_count_and_torch_takes_the_mask_too():
    mask, tensors, seen = (
        flex.create_block_mask(causal, None, None, 64, 64, "cpu", 32),
        heads_first(1, 64, 64),
        lower(64, 64),
    )
    torch.testing.assert_close(flex.flex_attention(*tensors, None, mask), theirs.flex_attention(*tensors, None, mask))
    mask.full_kv_num_blocks.zero_()
    seen[32:, :32] = False
    assert_sees(mask, seen, *tensors)


def test_an_unlisted_block_is_hidden_and_a_full_one_skips_the_function():
    counts, partial, full = (
        torch.tensor([[x]], dtype=torch.int32) for x in ([1, 1], [[0, 2, 1], [1, 0, 0]], [[2, 0, 0], [0, 0, 0]])
    )
    mask = theirs.BlockMask.from_kv_blocks(counts, partial, counts, full, 32, causal)
    seen = lower(64, 96)
    seen[:32, 64:] = True
    assert_sees(mask, seen, *heads_first(2, 64, 96))
    seen[:32, 64:] = seen[32:, :32] = False
    assert_sees(
        theirs.BlockMask.from_kv_blocks(counts, partial, BLOCK_SIZE=32, mask_mod=causal), seen, *heads_first(2, 64, 96)
    )


@pytest.mark.parametrize("module", [flex, theirs], ids=["regard", "torch"])
def test_a_slice_decodes_with_its_own_function_or_refuses(module):
    q, k, v = heads_first(4, 1, 256)
    row = module.create_block_mask(causal, 4, None, 256, 256, "cpu")[:, :, 1]
    row.seq_lengths, offset = (1, 256), torch.tensor(130)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex.flex_attention(q, k, v, block_mask=row)
    row.mask_mod = lambda b, h, q, k: k <= q + offset
    for position in (130, 199):
        offset.fill_(position)
        assert_sees(row, lower(1, 256, position), q, k, v)


@pytest.mark.parametrize("module", [flex, theirs], ids=["regard", "torch"])
def test_a_mask_is_built_again_only_after_a_change(module):
    reach, tensors = torch.tensor(0), heads_first(1, 100, 100)
    mask = module.create_block_mask(flex.or_masks(lambda b, h, q, k: k <= q + reach), None, None, 100, 100, "cpu")
    with mock.patch.object(_block_masks, "_build", wraps=_block_masks._build) as build:
        for offset in (0, 0, 5, 5):
            if reach != offset:
                reach.fill_(offset)
            assert_sees(mask, lower(100, 100, offset), *tensors)
    assert build.call_count == (1 if module is flex else 2)


CHANGES = {
    "in place": (torch.int64, lambda state: state.reach.fill_(9)),
    "narrow": (torch.uint8, lambda state: state.reach.fill_(9)),
    "data": (torch.int64, lambda state: state.reach.data.fill_(9)),
    "another tensor": (torch.int64, lambda state: setattr(state, "reach", torch.tensor(9))),
    "number": (None, lambda state: setattr(state, "reach", 9)),
}


def assert_follows(change, module, attend):
    """As in torch, the lists stay as they were, and the partial blocks see the change."""
    dtype, apply = CHANGES[change]
    state = SimpleNamespace(reach=2 if dtype is None else torch.tensor(2, dtype=dtype))
    mask = module.create_block_mask(lambda b, h, q, k: k <= q - state.reach, None, None, 64, 64, "cpu", 32)
    tensors, changed = heads_first(1, 64, 64), lower(64, 64, -9)
    for seen in (lower(64, 64, -2), changed):
        expected = flex.flex_attention(*tensors, block_mask=regard.Mask.from_dense(seen[None, None]))
        torch.testing.assert_close(attend(*tensors, block_mask=mask), expected)
        apply(state)


@pytest.mark.parametrize("module", [flex, theirs], ids=["regard", "torch"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("inference", [False, True])
def test_a_call_sees_what_the_function_reads_now(module, change, inference):
    with torch.inference_mode(inference):
        assert_follows(change, module, flex.flex_attention)


def test_a_mask_pickles():
    mask = pickle.loads(pickle.dumps(flex.create_block_mask(causal, None, None, 32, 32, "cpu", 32)))
    assert_sees(mask, lower(32, 32), *heads_first(1, 32, 32))


REACH = 2


def test_a_function_of_numbers_is_traced_again_only_after_a_change(monkeypatch):
    def behind(q, by=0):
        return q - by - REACH

    def fn(b, h, q, k):
        return k <= behind(q) - near

    near, tensors = 0, heads_first(1, 32, 32)
    mask = flex.create_block_mask(fn, None, None, 32, 32, "cpu", 32)
    with mock.patch.object(_built, "program_of", wraps=_built.program_of) as trace:
        assert_sees(mask, lower(32, 32, -2), *tensors)
    assert trace.call_count == 0
    near = 1
    assert_sees(mask, lower(32, 32, -3), *tensors)
    near, behind.__defaults__ = 0, (3,)
    assert_sees(mask, lower(32, 32, -5), *tensors)
    behind.__defaults__ = (0,)
    monkeypatch.setitem(globals(), "REACH", 7)
    assert_sees(mask, lower(32, 32, -7), *tensors)


@pytest.mark.parametrize("change", ["in place", "number"])
def test_a_compiled_call_sees_what_the_function_reads_now(change):
    torch.compiler.reset()
    assert_follows(change, flex, torch.compile(flex.flex_attention, fullgraph=True, backend="aot_eager"))


def test_a_change_leaves_hidden_and_full_blocks_as_they_were():
    reach, seen = torch.tensor(0), lower(64, 64)
    mask = flex.create_block_mask(lambda b, h, q, k: k <= q + reach, None, None, 64, 64, "cpu", 32)
    for offset in (9, -9):
        reach.fill_(offset)
        seen[:32, :32] = seen[32:, 32:] = lower(32, 32, offset)
        assert_sees(mask, seen, *heads_first(1, 64, 64))


def test_autocast_applies_as_in_torch():
    q, k, v = heads_first(1, 8, 8)
    with torch.autocast("cpu"):
        o = flex.flex_attention(q, k, v.bfloat16())
    assert torch.equal(o, flex.flex_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.parametrize("alias", [torch.Tensor.float, torch.Tensor.detach, torch.Tensor.contiguous])
def test_a_change_through_an_alias_is_not_lost(alias):
    def fn(score, b, h, q, k, returns_alias=True):
        other = alias(score)
        other *= 2
        return other if returns_alias else score

    q, k, v = heads_first(1, 8, 8)
    torch.testing.assert_close(flex.flex_attention(q, k, v, fn), flex.flex_attention(2 * q, k, v))
    with pytest.raises(NotImplementedError, match="changed an alias"):
        flex.flex_attention(q, k, v, lambda *args: fn(*args, False))


@pytest.mark.parametrize("module", [flex, theirs], ids=["regard", "torch"])
@pytest.mark.parametrize(
    ("words", "sizes"), [("100 keys", (2, 2, 64, 100)), ("batch", (3, 2, 64, 64)), ("heads", (2, 3, 64, 64))]
)
def test_a_mask_of_other_sizes_is_refused(module, words, sizes):
    mask = module.create_block_mask(lambda b, h, q, k: k <= q + b + h, *sizes, "cpu")
    with pytest.raises(ValueError, match=words):
        flex.flex_attention(*heads_first(2, 64, 64), block_mask=mask)


def test_bad_input_is_refused():
    q, k, v = heads_first(1, 8, 8, 4, 2)
    with pytest.raises(ValueError, match="without enable_gqa"):
        flex.flex_attention(q, k, v)
    with pytest.raises(ValueError, match="block_mask is a"):
        flex.flex_attention(k, k, v, block_mask=lower(8, 8))
    with pytest.raises(ValueError, match="reads that index"):
        flex.create_block_mask(lambda b, h, q, k: k <= b, None, None, 8, 8, "cpu")


def test_a_mask_alone_is_a_call_that_a_gpu_takes():
    q, k, v = heads_first(1, 300, 300, dim=64, dtype=torch.bfloat16)
    with mock.patch.object(flex, "attention", wraps=regard.attention) as attention:
        flex.flex_attention(q, k, v, block_mask=theirs.create_block_mask(causal, None, None, 300, 300, "cpu"))
    for target, engine in ((80, "mma"), (90, "hopper")):
        route = regard.explain(*attention.call_args.args, target=target, **attention.call_args.kwargs)
        assert route.engine == route.backward_engine == engine


@pytest.mark.gpu
@pytest.mark.parametrize("module", [flex, theirs], ids=["regard", "torch"])
def test_a_mask_alone_runs_on_a_real_gpu(module):
    tensors = [x.cuda().requires_grad_() for x in heads_first(2, 300, 300, dim=64, dtype=torch.bfloat16)]
    o = flex.flex_attention(*tensors, block_mask=module.create_block_mask(causal, None, None, 300, 300, "cuda"))
    expected = regard.scaled_dot_product_attention(*tensors, is_causal=True)
    results = ((x, *torch.autograd.grad(x.sum(), tensors)) for x in (o, expected))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)
