"""Small random models in vLLM's engine, beside transformers' eager attention in fp32."""

import contextlib
import functools
import gc
from typing import NamedTuple

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import regard

NEW_TOKENS = 8
CHUNK = 32
WINDOW = 20
SIZES = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 128, "max_position_embeddings": 256}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 32}
MODELS = {
    "llama": GQA,
    "mistral": GQA | {"sliding_window": WINDOW},
    "gemma2": GQA | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "granite_swa": GQA | {"sliding_window": WINDOW, "attention_multiplier": 0.2, "bos_token_id": 1, "eos_token_id": 2},
    "bloom": SIZES,
    "deepseek_v3": SIZES | MLA | {"num_key_value_heads": 4, "intermediate_size": 128, "max_position_embeddings": 256},
}
# What each model is there for, and a planted fault in it.
FAULTS = {
    "mistral": {"window": (WINDOW, None)},  # one key too wide
    "gemma2": {"softcap": None},
    "granite_swa": {"sinks": None},
    "bloom": {"alibi_slopes": None},
}
DRAFTERS = "ngram", "draft_model"
# In 16 bits a rounding may flip a greedy choice, and a key that rounds the other way to FP8 moves by up to an eighth.
ALLOWED_IN_16_BITS = {"auto": 0.15, "fp8": 0.5}


def drafts(method, folder):
    drafter = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {"model": folder}
    return drafter | {"method": method, "num_speculative_tokens": 3}


def prompts():
    """Two rounds. A prompt of the second goes on from one of the first, with which it shares four pages."""
    tokens = torch.randint(3, 256, (200,), generator=torch.Generator().manual_seed(1)).tolist()
    return [tokens[:5], tokens[10:80], tokens[100:106] * 4], [tokens[10:87], tokens[199:]]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @functools.cache
    def make(kind):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.15, **MODELS[kind])
        config.tie_word_embeddings = kind in ("gemma2", "bloom")
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for name, weight in model.named_parameters():
            if name.endswith("sinks"):
                weight.data.normal_(3, 1)
        if kind == "gemma2":  # or else it only repeats its last token
            model.model.embed_tokens.weight.data *= 0.1
            model.model.norm.weight.data += 9
        model.save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return model, str(folder)

    return make


@contextlib.contextmanager
def engine(folder, **settings):
    usual = {"attention_backend": "REGARD", "skip_tokenizer_init": True, "distributed_executor_backend": "uni"}
    usual |= {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": CHUNK, "block_size": 16}
    usual |= {"enable_prefix_caching": True, "kv_cache_memory_bytes": 2**21, "gpu_memory_utilization": 0.02}
    if torch.cuda.is_available():
        usual |= {"dtype": "float16"}
    else:
        usual |= {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    try:
        llm = LLM(folder, **usual | settings)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        gc.collect()
        with contextlib.suppress(RuntimeError):  # on a CPU it fails to empty a cache that is not there
            cleanup_dist_env_and_memory()


def generate(llm, rounds=None):
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=0)
    return [
        result
        for batch in rounds or prompts()
        for result in llm.generate([{"prompt_token_ids": x} for x in batch], sampling, use_tqdm=False)
    ]


def logprobs(result):
    (new,) = result.outputs
    return [step[token].logprob for token, step in zip(new.token_ids, new.logprobs, strict=True)]


class Verdict(NamedTuple):
    is_greedy: bool
    error: float  # the largest, in the log probability of a chosen token


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(*(x.to(torch.float8_e4m3fn).float() for x in (keys, values)), *args, **kwargs)


@torch.no_grad()
def judge(model, results, cache="auto"):
    """Leads transformers along vLLM's tokens. If each is its best one, they are its greedy text."""
    is_greedy, errors = True, []
    for result in results:
        new = torch.tensor(result.outputs[0].token_ids)
        assert len(new) == NEW_TOKENS
        text = torch.cat([torch.tensor(result.prompt_token_ids), new[:-1]])
        past = Fp8Cache() if cache == "fp8" else None
        expected = model(text[None], past_key_values=past).logits[0, -NEW_TOKENS:].log_softmax(-1)
        is_greedy &= torch.equal(expected.argmax(-1), new)
        errors.append(expected[range(NEW_TOKENS), new] - torch.tensor(logprobs(result)))
    return Verdict(is_greedy, torch.cat(errors).abs().max().item())


def assert_exact(model, results):
    verdict = judge(model, results)
    assert verdict.is_greedy
    assert verdict.error < 1e-3


@contextlib.contextmanager
def watching(fault=None):
    """Lists each call of Regard as its requests' (queries, keys), and gives it the options in `fault`."""
    calls, attention = [], regard.attention

    def watched(q, k, v, **options):
        calls.append(list(zip(options["cu_seqlens_q"].diff().tolist(), options["seqlens_kv"].tolist(), strict=True)))
        return attention(q, k, v, **options | (fault or {}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regard, "attention", watched)
        yield calls


@pytest.mark.parametrize("kind", FAULTS)
def test_it_gives_transformers_greedy_tokens_and_a_fault_does_not(models, kind):
    model, folder = models(kind)
    with engine(folder) as llm:
        with watching() as calls:
            results = generate(llm)
        assert_exact(model, results)
        assert any(queries > 1 and keys > queries + WINDOW for call in calls for queries, keys in call)  # a later chunk
        assert any(min(call)[0] == 1 < max(call)[0] for call in calls)  # a decode beside a prefill
        assert results[3].num_cached_tokens == 64

        assert llm.reset_prefix_cache()
        with watching(FAULTS[kind]):
            assert not judge(model, generate(llm, prompts()[:1])).is_greedy


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_order_of_strides(models, layout, monkeypatch):
    model, folder = models("llama")
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    with engine(folder) as llm:
        assert llm.llm_engine.vllm_config.cache_config.kv_cache_layout == layout
        assert_exact(model, generate(llm, prompts()[:1]))


@pytest.mark.parametrize("method", DRAFTERS)
def test_speculative_decoding(models, method):
    model, folder = models("llama")
    with engine(folder, speculative_config=drafts(method, folder)) as llm, watching() as calls:
        results = generate(llm, [[*prompts()[0], prompts()[0][2] * 5]])  # the last one ends at max_model_len
    assert_exact(model, results)
    assert any(queries == 4 and keys > 70 for call in calls for queries, keys in call)  # a token and its drafts


def assert_close(model, results, cache="auto"):
    assert judge(model, results, cache).error < ALLOWED_IN_16_BITS[cache]


def half(kind):
    return "bfloat16" if kind == "gemma2" else "float16"  # vLLM refuses Gemma 2 in fp16


@pytest.mark.parametrize("cache", ALLOWED_IN_16_BITS)
@pytest.mark.parametrize("kind", FAULTS)
def test_the_gpu_kernels_on_the_simulator(models, kind, cache, simulated_gpu):
    model, folder = models(kind)
    with engine(folder, dtype=half(kind), kv_cache_dtype=cache) as llm:
        assert_close(model, generate(llm), cache)
        assert llm.reset_prefix_cache()
        with watching(FAULTS[kind]):
            assert judge(model, generate(llm, prompts()[:1]), cache).error > ALLOWED_IN_16_BITS[cache]


def test_a_refusal_stops_the_engine_at_start_up(models):
    with pytest.raises(ValueError, match="head size is 36"), engine(models("llama")[1], hf_overrides={"head_dim": 36}):
        pass


@pytest.mark.gpu
@pytest.mark.parametrize(("graphs", "cache"), [("NONE", "auto"), ("FULL_AND_PIECEWISE", "fp8"), ("FULL", "auto")])
@pytest.mark.parametrize("kind", FAULTS)
def test_on_a_gpu(models, kind, graphs, cache):
    model, folder = models(kind)
    with engine(folder, dtype=half(kind), kv_cache_dtype=cache, compilation_config={"cudagraph_mode": graphs}) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name == graphs
        results = generate(llm)
    assert_close(model, results, cache)
    assert results[3].num_cached_tokens == 64


@pytest.mark.gpu
@pytest.mark.parametrize("method", DRAFTERS)
def test_speculative_decoding_with_graphs(models, method):
    model, folder = models("llama")
    with engine(folder, speculative_config=drafts(method, folder)) as llm:
        assert_close(model, generate(llm))


@pytest.mark.gpu
def test_a_model_is_batch_invariant(models, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # the mode replaces torch's operators for good
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    model, folder = models("mistral")
    with engine(folder) as llm:
        batch = prompts()[0]
        together, alone = generate(llm, [batch]), generate(llm, [[prompt] for prompt in batch])
    assert_close(model, together)
    assert list(map(logprobs, together)) == list(map(logprobs, alone))
