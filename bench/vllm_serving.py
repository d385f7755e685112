"""Times vLLM's engine on a model with Llama 3 8B's shape, with its default attention backend and with Regard's.

The weights are random, and the clock is the wall's. Each backend has a process of its own.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from bench.arguments import positive

BACKENDS = {"default": None, "regard": "REGARD"}
GRAPHS = "FULL_AND_PIECEWISE", "FULL", "FULL_DECODE_ONLY", "NONE"
SIZES = {
    "layers": (32, "of the model"),
    "kv-heads": (8, "each with four heads of q and 512 columns of the model"),
    "vocabulary": (128256, "of the model"),
    "requests": (64, "in the batch"),
    "short": (128, "tokens of the short prompt, and the least in the batch"),
    "long": (8192, "tokens of the long prompt, and twice the most in the batch"),
    "new": (256, "tokens made for each request of the batch"),
    "rounds": (3, "of the batch, whose median is reported"),
}
HEAD_DIM, GROUP = 128, 4
STEP_TOKENS = 8192  # the most in one step; longer prompts are cut
LARGEST_PAGE = 256  # that a backend may choose
PROMPTS_A_ROUND = 3  # a lone prompt is quick, and its time is noisier than the batch's

# The engine runs in the process that times it, reports to nobody, and listens only on the loopback.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",  # piecewise graphs without torch.compile
}


class Result(NamedTuple):
    setting: str  # as vLLM settled it
    tokens_a_second: float
    short_seconds: float
    long_seconds: float


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.vllm_serving", description=__doc__)
    parser.add_argument("--backends", choices=BACKENDS, nargs="+", default=list(BACKENDS))
    parser.add_argument("--graphs", choices=GRAPHS, default=GRAPHS[0], help=f"default: {GRAPHS[0]}")
    for name, (default, meaning) in SIZES.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning}; default: {default}")
    options = parser.parse_args(argv)
    if options.long < 2 * options.short:
        parser.error("--long must be at least twice --short")
    return options


def batch_lengths(options: argparse.Namespace) -> list[int]:
    """As many prompts in each doubling of the length as in any other, shuffled."""
    ratio = (options.long / 2 / options.short) ** (1 / max(options.requests - 1, 1))
    lengths = [round(options.short * ratio**index) for index in range(options.requests)]
    return random.Random(0).sample(lengths, len(lengths))


def model_config(options: argparse.Namespace) -> dict[str, Any]:
    """A Mistral with no window is a Llama. vLLM has its own layers for it, which are fused without torch.compile."""
    width = options.kv_heads * GROUP * HEAD_DIM
    return {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": None,
        "num_hidden_layers": options.layers,
        "hidden_size": width,
        "intermediate_size": width * 7 // 2,
        "num_attention_heads": options.kv_heads * GROUP,
        "num_key_value_heads": options.kv_heads,
        "vocab_size": options.vocabulary,
        "max_position_embeddings": options.long + options.new,
        "rope_theta": 500000.0,
    }


def engine_settings(options: argparse.Namespace, has_gpu: bool) -> dict[str, Any]:
    """The cache holds the whole batch, so no request is preempted. No round finds the prompts of an earlier one."""
    slots = options.long + sum(length + options.new + LARGEST_PAGE for length in batch_lengths(options))
    slot_bytes = options.layers * options.kv_heads * HEAD_DIM * 2 * 2  # K and V, in bf16
    settings = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "uni",
        "enable_prefix_caching": False,
        "max_num_seqs": options.requests,
        "max_num_batched_tokens": max(min(STEP_TOKENS, options.long), options.requests),
        "kv_cache_memory_bytes": slots * slot_bytes,
        "gpu_memory_utilization": 0.2,  # it only has to be free, since the cache's size is given
        "kernel_config": {"enable_jit_warmup": False},  # the first round warms up what is used
    }
    if not has_gpu:
        return settings | {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    requests = {1, *(-(-options.requests * quarters // 4) for quarters in range(1, 5))}  # few, for a quick start
    graphs = {
        "cudagraph_mode": options.graphs,
        "decode_cudagraph_capture_request_sizes": sorted(requests),
        "prefill_cudagraph_capture_token_sizes": sorted(requests | {options.short}),
    }
    return settings | {"compilation_config": {"mode": "NONE", **graphs}}


def seconds_to_serve(llm: Any, lengths: Sequence[int], new: int, options: argparse.Namespace) -> float:
    from vllm import SamplingParams

    tokens = random.Random(0)
    prompts = [{"prompt_token_ids": tokens.choices(range(options.vocabulary), k=length)} for length in lengths]
    sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    if any(len(result.outputs[0].token_ids) != new for result in results):
        raise SystemExit(f"a request did not get its {new} tokens")
    return seconds


def time_engine(llm: Any, options: argparse.Namespace) -> tuple[float, float, float]:
    def seconds(lengths: Sequence[int], new: int, rounds: int) -> float:
        seconds_to_serve(llm, lengths, min(new, 4), options)
        return median(seconds_to_serve(llm, lengths, new, options) for _ in range(rounds))

    batch = seconds(batch_lengths(options), options.new, options.rounds)
    short, long = (seconds([length], 1, PROMPTS_A_ROUND * options.rounds) for length in (options.short, options.long))
    return options.requests * options.new / batch, short, long


def measure(backend: str, options: argparse.Namespace) -> Result:
    """vLLM reads its variables and settles its platform as it is imported. So this needs a fresh process."""
    os.environ.update(ENVIRONMENT | dict(os.environ))
    import torch

    if not (has_gpu := torch.cuda.is_available()):
        if BACKENDS[backend] is None:
            raise SystemExit("vLLM's default backend needs a GPU: on a CPU, pass --backends regard")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or else vLLM turns Triton off
        importlib.import_module("tests.vllm.cpu_platform").run_vllm_on_the_cpu()
    from vllm import LLM
    from vllm.distributed import destroy_distributed_environment

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model_config(options)))
        llm = LLM(folder, attention_backend=BACKENDS[backend], **engine_settings(options, has_gpu))
        try:
            config = llm.llm_engine.vllm_config
            layer = next(iter(config.compilation_config.static_forward_context.values()))
            version = getattr(layer.impl, "vllm_flash_attn_version", "")
            setting = (
                f"{layer.attn_backend.get_name()}{version} on {torch.cuda.get_device_name() if has_gpu else 'a CPU'}, "
                f"pages of {config.cache_config.block_size}, graphs {config.compilation_config.cudagraph_mode.name}"
            )
            return Result(setting, *time_engine(llm, options))
        finally:
            llm.llm_engine.engine_core.shutdown()
            destroy_distributed_environment()


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    print(f"{vars(options)}; the batch's prompts have {sum(batch_lengths(options))} tokens", flush=True)
    results = {}
    for backend in options.backends:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[backend] = result = process.submit(measure, backend, options).result()
            print(
                f"{backend}: {result.tokens_a_second:.1f} output tokens/s; first token in "
                f"{result.short_seconds * 1e3:.2f} ms (short) and {result.long_seconds * 1e3:.2f} ms (long); "
                f"{result.setting}",
                flush=True,
            )
    if results.keys() == BACKENDS.keys():
        ours, theirs = results["regard"], results["default"]
        print(
            f"Regard's lead: {ours.tokens_a_second / theirs.tokens_a_second:.3f} in tokens/s; to the first token "
            f"{theirs.short_seconds / ours.short_seconds:.3f} (short) "
            f"and {theirs.long_seconds / ours.long_seconds:.3f} (long)"
        )


if __name__ == "__main__":
    main()
