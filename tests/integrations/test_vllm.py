"""What the vLLM plug-in promises without vLLM. tests/vllm runs it inside vLLM."""

import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch

import regard
import regard.vllm
from regard.vllm._cache import CACHE_DTYPES, FP8_DTYPES, keys_and_values, refusal

JOB = """
import sys, regard, regard.vllm
assert "vllm" not in sys.modules
import vllm
"""


def test_importing_it_does_not_import_vllm(tmp_path):
    (tmp_path / "vllm.py").touch()
    subprocess.run([sys.executable, "-c", JOB], cwd=tmp_path, check=True)


@pytest.mark.parametrize("registry", [None, mock.Mock(AttentionBackendEnum=object())], ids=["none", "closed"])
def test_it_only_warns_in_a_vllm_that_takes_no_new_backend(registry, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", registry)
    assert regard.vllm.register() is None
    assert "needs vLLM 0.36" in caplog.text


@pytest.mark.parametrize("target", [80, 90, 100, 120])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_gpu_takes_every_order_of_strides_and_every_step_with_the_same_kernels(target, dtype):
    """So nothing compiles once vLLM has warmed up."""
    kernels = set()
    for order, (requests, longest) in itertools.product(
        itertools.permutations(range(4)), [(64, 1), (2, 300), (9, 900)]
    ):
        layers = torch.empty_permuted((3, 500, 2, 16, 256), (*order, 4), dtype=dtype, device="meta")
        q = torch.empty(requests * longest, 8, 128, dtype=torch.bfloat16, device="meta")
        table = q.new_empty(requests + 1, 200, dtype=torch.int32)
        lengths = {"cu_seqlens_q": table.new_empty(requests + 1), "seqlens_kv": table.new_empty(requests)}
        options = {"page_table": table[1:], "causal": True, "max_seqlen_q": longest, "target": target}
        kernels.add(regard.explain(q, *keys_and_values(layers[1]), **lengths, **options).variants)
    (variants,) = kernels
    assert any("decode" in name for name in variants)


@pytest.mark.parametrize("cache", [x for x in CACHE_DTYPES if x != "float16"])
def test_it_refuses_the_head_sizes_that_a_gpu_cannot_read_in_place(cache):
    step = 16 if cache in FP8_DTYPES else 8
    served = [dim for dim in range(4, 600, 4) if refusal(dim, torch.bfloat16, cache) is None]
    assert served == list(range(step, 513, step))
