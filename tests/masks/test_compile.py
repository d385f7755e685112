"""Masks under torch.compile, torch.export and torch.func."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import regard
from regard import Mask
from tests.masks.support import assert_attends, causal, documents, inputs, pairs_of, shown_by
from tests.masks.test_trace import FUNCTIONS, SHAPE


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def document_ids(batch, tokens):
    return torch.arange(batch * tokens).view(batch, tokens) // 37


def in_documents(ids, reach):
    return lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (q - k < reach)


def attend_in_documents(q, k, v, ids, reach):
    mask = Mask.from_function(in_documents(ids, reach), q.shape[0], None, q.shape[1], k.shape[1])
    return regard.attention(q, k, v, mask=mask)


def test_new_lengths_batches_and_numbers_compile_nothing():
    compiled, stance = torch.compile(attend_in_documents, fullgraph=True, dynamic=True), "default"
    for batch, tokens, reach in ((4, 100, 9), (4, 257, 20), (3, 64, 5), (2, 700, 30)):
        (q, k, v), ids = inputs(batch, tokens, tokens, heads=1), document_ids(batch, tokens)
        seen = pairs_of(in_documents(ids, reach), batch, 1, tokens, tokens)
        with torch.compiler.set_stance(stance):
            assert_attends(compiled(q, k, v, ids, reach), q, k, v, seen)
        stance = "fail_on_recompile"


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"numpy"}))
def test_a_function_is_traced_as_in_eager_mode(name):
    build = torch.compile(lambda: Mask.from_function(FUNCTIONS[name], *SHAPE), backend="eager", fullgraph=True)
    assert torch.equal(shown_by(build()), pairs_of(FUNCTIONS[name], *SHAPE))


def test_the_other_sources():
    def build(seen, begin, chosen):
        rows, keys = seen.shape[2:]
        return (
            Mask.from_dense(seen.expand(2, 3, rows, keys)),
            Mask.from_intervals(begin, torch.full((), 50).expand(begin.shape), keys),
            Mask.from_blocks(chosen, (16, 8), rows, keys),
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(build, backend=counter, fullgraph=True, dynamic=True)
    for rows, keys in ((70, 90), (140, 65)):
        given = torch.rand(1, 1, rows, keys) < 0.5, torch.randint(60, (2, 1, rows, 3))
        given += (torch.randint(9, (1, 3, -(-rows // 16), 4)),)
        for mask, expected in zip(compiled(*given), build(*given), strict=True):
            assert mask.nbytes == expected.nbytes and torch.equal(shown_by(mask), shown_by(expected))
    assert counter.frame_count == 1


def test_a_new_mask_as_an_argument_compiles_nothing():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(regard.attention, backend=counter, fullgraph=True)
    for tokens, size in ((100, 9), (100, 30), (150, 9), (260, 50), (70, 3)):
        (q, k, v), fn = inputs(2, tokens, tokens), documents(torch.arange(tokens) // size)
        o = compiled(q, k, v, mask=Mask.from_function(fn, None, None, tokens, tokens))
        assert_attends(o, q, k, v, pairs_of(fn, 1, 1, tokens, tokens))
    assert counter.frame_count == 2  # the second with dynamic lengths


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_update_in_the_graph(backend):
    (q, k, v), ids = inputs(1, 100, 100), torch.zeros(100, dtype=torch.int32)
    mask = Mask.from_function(documents(ids), None, None, 100, 100)
    step = torch.compile(lambda: regard.attention(q, k, v, mask=mask.update()), backend=backend, fullgraph=True)
    for size in (9, 40):
        seen = pairs_of(documents(ids.copy_(torch.arange(100) // size)), 1, 1, 100, 100)
        assert_attends(step(), q, k, v, seen)
        assert torch.equal(shown_by(mask), seen)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("compiled", ["attention", "update", "both"])
def test_a_backward_never_uses_a_later_mask(backend, compiled):
    """It is refused, unless the compiler has kept the earlier one."""
    (q, k, v), ids = inputs(1, 100, 100), torch.arange(100) // 9
    mask, seen = Mask.from_function(documents(ids), None, None, 100, 100), pairs_of(documents(ids), 1, 1, 100, 100)
    ids.zero_()

    def maybe(name, fn):
        return torch.compile(fn, backend=backend, fullgraph=True) if compiled == name else fn

    def step():
        o = maybe("attention", regard.attention)(q, k, v, mask=mask)
        maybe("update", mask.update)()
        return o

    try:
        assert_attends(maybe("both", step)(), q, k, v, seen)
    except RuntimeError as error:
        assert "inplace operation" in str(error) or "mask was updated" in str(error)


class BuildsItsMask(torch.nn.Module):
    def forward(self, q, k, v, ids):
        return attend_in_documents(q, k, v, ids, 20)


class TakesAMask(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return regard.attention(q, k, v, mask=mask)


def saved_and_loaded(program):
    file = io.BytesIO()
    program.example_inputs = None
    torch.export.save(program, file)
    return torch.export.load(file).module()


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")  # entering a function mode
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_build(strict):
    shapes = [{1: torch.export.Dim("tokens", max=10**6)}] * 4
    example = (*inputs(2, 100, 100), document_ids(2, 100))
    module = saved_and_loaded(torch.export.export(BuildsItsMask(), example, dynamic_shapes=shapes, strict=strict))
    (q, k, v), ids = inputs(2, 333, 333), document_ids(2, 333)
    assert_attends(module(q, k, v, ids), q, k, v, pairs_of(in_documents(ids, 20), 2, 1, 333, 333))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_mask_as_an_exported_input():
    (q, k, v), fn = inputs(2, 100, 100), lambda b, h, q, k: k >= q
    module = saved_and_loaded(torch.export.export(TakesAMask(), (q, k, v, Mask.from_function(causal, 2, 2, 100, 100))))
    assert_attends(module(q, k, v, Mask.from_function(fn, 2, 2, 100, 100)), q, k, v, pairs_of(fn, 1, 1, 100, 100))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func():
    (q, k, v), mask = inputs(2, 70, 70), Mask.from_function(causal, None, None, 70, 70)

    def loss(q, **options):
        return regard.attention(q, k, v, **options).square().sum()

    each = torch.func.vmap(torch.func.grad(loss))
    torch.testing.assert_close(each(torch.stack([q, -q]), mask=mask), each(torch.stack([q, -q]), causal=True))


def test_meta_tensors():
    q, mask = torch.empty(2, 70, 2, 16, device="meta"), Mask.from_function(causal, None, None, 70, 70, "meta")
    assert regard.attention(q, q, q, mask=mask).shape == q.shape
    assert repr(mask) == "Mask(function, shape=(1, 1, 70, 70), device='meta')"
    assert regard.explain(q, q, q, mask=mask).visible_share is None
    with pytest.raises(ValueError, match=r"mask.seq_q is 70"):
        regard.attention(q[:, 1:], q, q, mask=mask)
