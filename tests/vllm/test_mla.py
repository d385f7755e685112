"""A small random DeepSeek, whose latents have the real width, in vLLM's engine."""

import contextlib

import pytest

import regard
import regard.vllm
from tests.vllm.test_engine import assert_close, assert_exact, drafts, engine, generate, judge, models, prompts

__all__ = ["models"]  # a fixture

regard.vllm.register()  # `LLM` reads attention_config before it loads any plug-in

ON_REGARD = {"attention_backend": "REGARD_MLA", "attention_config": {"mla_prefill_backend": "REGARD"}}


@contextlib.contextmanager
def watching(**fault):
    """Gathers what kinds of call Regard gets, and gives the decodes the options in `fault`."""
    kinds, attention = set(), regard.attention

    def watched(q, k, v, **options):
        if "page_table" not in options:
            kinds.add("prefill" if options.get("causal") else "context")
            return attention(q, k, v, **options)
        assert (k.shape[-1], v.shape[-1], v.data_ptr()) == (576, 512, k.data_ptr())
        kinds.add("drafts" if options["max_seqlen_q"] > 1 else "decode")
        return attention(q, k, v, **options | fault)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regard, "attention", watched)
        yield kinds


def test_it_gives_transformers_greedy_tokens_and_a_fault_does_not(models):
    model, folder = models("deepseek_v3")
    with engine(folder, **ON_REGARD) as llm:
        with watching() as kinds:
            results = generate(llm)
        assert_exact(model, results)
        assert kinds == {"prefill", "context", "decode"}
        assert results[3].num_cached_tokens == 64

        assert llm.reset_prefix_cache()
        with watching(scale=None):  # the model's is that of 192 columns, not of 576
            assert not judge(model, generate(llm, prompts()[:1])).is_greedy


def test_speculative_decoding(models):
    model, folder = models("deepseek_v3")
    with engine(folder, speculative_config=drafts("ngram", folder), **ON_REGARD) as llm, watching() as kinds:
        assert_exact(model, generate(llm, [[*prompts()[0], prompts()[0][2] * 5]]))
    assert "drafts" in kinds


def test_the_gpu_kernels_on_the_simulator(models, simulated_gpu):
    model, folder = models("deepseek_v3")
    with engine(folder, dtype="float16", **ON_REGARD) as llm:
        assert_close(model, generate(llm, prompts()[:1]))


@pytest.mark.gpu
@pytest.mark.parametrize(("graphs", "cache"), [("NONE", "auto"), ("FULL_AND_PIECEWISE", "auto"), ("NONE", "fp8")])
def test_on_a_gpu(models, graphs, cache):
    model, folder = models("deepseek_v3")
    with engine(folder, kv_cache_dtype=cache, compilation_config={"cudagraph_mode": graphs}, **ON_REGARD) as llm:
        assert_close(model, generate(llm), cache)
