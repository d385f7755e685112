"""Hides each private name of torch in turn, in a forked child that then imports Regard. Prints each child's verdict.

A real rename would reach torch's own uses of the name too. So it is hidden only while Regard looks it up.
"""

import json
import multiprocessing
import pkgutil
import traceback
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._dynamo  # imported once, for all children
import torch.nn.attention.varlen
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode


def switch(regard, q):
    regard.use_in_torch()


def dropout_under_switch(regard, q):
    with regard.use_in_torch():
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)


def transform(regard, q):
    torch.func.grad(lambda x: regard.attention(x, x, x).sum())(q)


def count_packed(regard, q):
    offsets = torch.tensor([0, 5], dtype=torch.int32)
    with FlopCounterMode(display=False):
        regard.attention(q[0], q[0], q[0], cu_seqlens_q=offsets, cu_seqlens_kv=offsets)


SDPA = "torch:ops.aten.scaled_dot_product_attention.default"
ALLOCATE_ON_GPU = "torch._C:_dynamo.guards._empty_strided_cuda"

# Each name, and what must refuse without it. transformers is too slow to import for each, so its three are called bare.
AT_IMPORT = {
    "torch._C:_len_torch_dispatch_stack": None,
    "torch._C:_is_tracing": None,
    "torch._C:_is_torch_function_mode_enabled": None,
    "torch._ops:_len_torch_dispatch_stack_pre_dispatch": None,
    "torch._C:_functorch.is_legacy_batchedtensor": None,
    "torch._C:_autograd._top_saved_tensors_default_hooks": None,
    "torch.autograd.forward_ad:_current_level": None,
    "torch._C:_dynamo.guards._empty_strided_cpu": None,
    ALLOCATE_ON_GPU: None,
    "torch._C:_cuda_getDevice": None,
    "torch:Tensor._is_zerotensor": None,
    "torch:Tensor._version": None,
    "torch.autograd:_get_sequence_nr": None,
    "torch.utils._pytree:register_pytree_node": None,
    "torch.utils._pytree:GetAttrKey": None,
    "torch._C:_are_functorch_transforms_active": switch,
    "torch._C:_functorch.TransformType": transform,
    "torch._C:_functorch.get_interpreter_stack": transform,
    "torch._subclasses.fake_tensor:is_fake": count_packed,
    "torch._subclasses.fake_tensor:FakeTensor": switch,
    "torch._subclasses.functional_tensor:FunctionalTensor": switch,
    "torch.library:Library._destroy": switch,
    "torch.utils._contextlib:context_decorator": lambda regard, q: regard.use_in_torch()(print),
    "torch._C:_current_autograd_node": dropout_under_switch,
    "torch:_assert_async": lambda regard, q: regard._torch_internals.assert_async(q),
    "torch.utils._pytree:tree_map_only": lambda regard, q: regard._torch_internals.tree_map_only(int, abs, ()),
}
AT_USE = {
    "torch:ops.torch_attn._varlen_attn": switch,
    f"{SDPA}._schema": switch,
    f"{SDPA}._dispatch_cache": switch,
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx": (
        lambda regard, q: regard._torch_internals.compiles_one_graph()
    ),
}


class Absent:
    def __get__(self, *_):
        raise AttributeError


@contextmanager
def hidden(path):
    module, _, attributes = path.partition(":")
    parents, _, name = attributes.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parents}")
    with pytest.MonkeyPatch.context() as patch:
        if parents == "ops.torch_attn":  # which would find the operator again
            patch.setattr(torch.ops, "torch_attn", SimpleNamespace())
        elif isinstance(owner, type) and name not in vars(owner):
            patch.setattr(owner, name, Absent())
        else:
            patch.delattr(owner, name, raising="cuda" not in name)
        assert not hasattr(pkgutil.resolve_name(f"{module}:{parents}"), name)
        yield


def check_attention(regard, q):
    """Plain calls, and one of each kind that the private names tell from those."""

    def ours(x):
        return regard.attention(x, x, x, causal=True)

    def theirs(x):
        return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)

    def results(function):
        x = q.clone().requires_grad_()
        o = function(x)
        d_os = torch.stack([q, -q])
        return (
            function(q),
            torch.autograd.grad(o, x, q, retain_graph=True),
            torch.autograd.grad(o, x, torch._efficientzerotensor(o.shape, device=q.device), retain_graph=True),
            torch.autograd.grad(o, x, d_os, is_grads_batched=True),
        )

    torch.testing.assert_close(results(ours), results(theirs), rtol=0, atol=1e-5)
    for pre_dispatch in (False, True):
        assert "regard.attention" in make_fx(ours, pre_dispatch=pre_dispatch)(q).code
    assert "regard::attention" in str(torch.jit.trace(ours, q, check_trace=False).graph)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has a tangent"):
        ours(forward_ad.make_dual(q, q))


def check(path):
    with hidden(path) if path in AT_IMPORT else nullcontext():
        import regard
    q = torch.randn(1, 5, 2, 8, generator=torch.Generator().manual_seed(0))
    if feature := (AT_IMPORT | AT_USE)[path]:
        with hidden(path) if path in AT_USE else nullcontext(), pytest.raises(RuntimeError) as caught:
            feature(regard, q)
        assert f"needs {path.replace(':', '.')}, " in str(caught.value)
        assert torch.__version__ in str(caught.value)
    check_attention(regard, q)
    if path == ALLOCATE_ON_GPU:
        with mock.patch("torch.empty_strided") as allocate:
            regard._torch_internals.empty_current_gpu((2,), (1,), torch.half)
        allocate.assert_called_once_with((2,), (1,), dtype=torch.half, device="cuda")


def verdict(path):
    try:
        check(path)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "passed"


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with forward_ad.dual_level():  # loads its decompositions, once
        forward_ad.make_dual(torch.ones(1), torch.ones(1))
    paths = [*AT_IMPORT, *AT_USE]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(paths, pool.map(verdict, paths, chunksize=1), strict=True))))
