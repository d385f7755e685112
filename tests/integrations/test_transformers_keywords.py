"""What models give their attention beside the mask. A keyword that is dropped would be a silently wrong result."""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from regard.transformers import _attend
from regard.transformers._mask_reader import describe
from tests.integrations.models import LAYERS, assert_close, batch, build
from tests.integrations.support import assert_matches, calls_from, normal, on_devices

READ_BY_NAME = {"is_causal", "sliding_window", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
LEAVE_THE_RESULT_ALONE = {"position_ids", "output_attentions", "deterministic"}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
INDEXER = {"index_topk": 5, "index_head_dim": 64, "index_n_heads": 8, "q_lora_rank": 16}
SPARSE = {
    "deepseek_v32": INDEXER | {"num_key_value_heads": 4, "first_k_dense_replace": LAYERS, "kv_lora_rank": 16},
    # Its indexer scores padding too, so a later sparse layer would depend on the outputs at padding tokens.
    "minimax_m3_vl_text": EXPERTS
    | {"layer_types": ["minimax_m3_sparse", "full_attention"], "index_block_size": 2, "index_topk_blocks": 2}
    | {"index_n_heads": 2, "num_local_experts": 2},
    "deepseek_v4": EXPERTS
    | INDEXER
    | {"layer_types": ["compressed_sparse_attention"] * LAYERS, "sliding_window": 6, "n_routed_experts": 2}
    | {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 16},
}


def test_every_keyword_of_every_model_is_known():
    given = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "attention_interface(" in (text := path.read_text()):
            calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
            calls = [call for call in calls if getattr(call.func, "id", None) == "attention_interface"]
            given |= {keyword.arg for call in calls for keyword in call.keywords if keyword.arg}
    assert "scaling" in given
    assert not given - inspect.signature(_attend).parameters.keys() - READ_BY_NAME - LEAVE_THE_RESULT_ALONE


@pytest.mark.parametrize("name", SPARSE)
@torch.no_grad()
def test_sparse_models(name):
    ours, eager, _ = build(name, "cpu", SPARSE[name])
    for kind in ("plain", "right", "left"):
        inputs = batch(kind, "cpu")
        real = inputs.get("attention_mask", inputs["input_ids"]).bool()
        with calls_from("transformers") as calls:
            assert_close(ours(**inputs).logits[real], eager(**inputs).logits[real], None)
        assert len(calls) == LAYERS


@torch.no_grad()
def test_a_collators_boundaries_on_sparse_models():
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": [*range(1, 25)]}])
    ours, eager, _ = build("deepseek_v32", "cpu", SPARSE["deepseek_v32"])
    assert_close(ours(**inputs).logits, eager(inputs["input_ids"]).logits, None)
    with pytest.raises(NotImplementedError, match="compressed keys"):
        build("deepseek_v4", "cpu", SPARSE["deepseek_v4"])[0](**inputs)


@on_devices
@pytest.mark.parametrize(("keyword", "size", "groups"), [("indices", 1, ()), ("block_indices", 4, (2,))])
def test_chosen_keys(device, keyword, size, groups):
    """Each query chooses its own block, two others that may be ahead of it, and none."""
    own = (torch.arange(30, device=device) // size).expand(2, *groups, 30)[..., None]
    chosen = torch.cat([own, torch.randint(30 // size, (2, *groups, 30, 2), device=device), -torch.ones_like(own)], -1)
    keep = (chosen[..., None] == own.mT[..., None, :]).any(-2).tril()
    keep = keep.repeat_interleave(2, 1) if groups else keep[:, None]
    module = SimpleNamespace(indexer=SimpleNamespace(block_size=size))
    mask = describe(batch_size=2, q_length=30, kv_length=30, device=device)

    def expected(q, k, v):
        return ((q @ k.mT / 8).where(keep, -torch.inf).softmax(-1) @ v).transpose(1, 2)

    inputs = normal(device, *[(2, 4, 30, 64)] * 3)
    assert_matches(lambda *x: _attend(module, *x, mask, **{keyword: chosen})[0], expected, inputs)
    with pytest.raises(NotImplementedError, match="block_indices but no mask"):
        _attend(module, *inputs, None, block_indices=chosen)


@on_devices
@pytest.mark.parametrize("packed", [False, True])
def test_a_sink_for_each_query(device, packed):
    cu = torch.tensor([0, 30, 60]) if packed else None
    keep = torch.ones(30, 30, dtype=torch.bool, device=device).tril()

    def ours(q, k, v, sinks):
        return _attend(None, q, k, v, None, is_causal=True, sinks=sinks, cu_seq_lens_q=cu, cu_seq_lens_k=cu)[0]

    def expected(q, k, v, sinks):
        weights = torch.cat([(q @ k.mT / 8).where(keep, -torch.inf), sinks], -1).softmax(-1)
        return (weights[..., :-1] @ v).transpose(1, 2)

    assert_matches(ours, expected, normal(device, *[(2, 4, 30, 64)] * 3, (2, 4, 30, 1)))
