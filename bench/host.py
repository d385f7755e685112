"""What Regard costs the host: an eager call beside torch's, a first compilation, and a plan loaded from the cache."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch
import torch.nn.functional as F

import regard

CALLS = 200  # few enough that a GPU's launch queue never fills and makes the host wait
ROUNDS = 15
SWITCHED = "the same under the switch"


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def eager_microseconds(device: str) -> dict[str, float]:
    """The median host time of a call on a tiny causal problem, with the contenders taking turns."""
    tokens, dtype = (128, torch.bfloat16) if device == "cuda" else (1, torch.float32)
    plain = [torch.randn(1, tokens, 2, 64, device=device, dtype=dtype) for _ in range(3)]
    calls: dict[str, Callable[[], torch.Tensor]] = {}
    for mode, bshd in (("inference", plain), ("training", [t.detach().requires_grad_() for t in plain])):
        calls[f"regard.attention, {mode}"] = _regard_call(*bshd)
        theirs = _torch_call(*(t.transpose(1, 2) for t in bshd))
        calls[f"F.scaled_dot_product_attention, {mode}"] = calls[f"{SWITCHED}, {mode}"] = theirs
        if mode == "training":
            torch.autograd.grad(calls[f"regard.attention, {mode}"](), bshd, plain[0])  # as in any step but the first
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            with regard.use_in_torch(name.startswith(SWITCHED)):
                synchronize(device)
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: median(values[1:]) for name, values in times.items()}


def _regard_call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: regard.attention(q, k, v, causal=True)


def _torch_call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True)


def first_call_milliseconds(device: str, cache: str) -> dict[str, float]:
    """For a fresh process. torch's own start-up is paid first; Regard's falls on the first entry."""
    os.environ["REGARD_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own, which would hide the compilation
    tokens = 2048 if device == "cuda" else 16
    warm = torch.ones(1, device=device, requires_grad=True)
    torch.autograd.grad(warm * 2, warm, torch.ones_like(warm))
    times = {}
    for dim in (64, 128):
        inputs = [torch.randn(1, tokens, 16, dim, device=device).bfloat16().requires_grad_() for _ in range(3)]
        d_o = torch.randn_like(inputs[0])
        synchronize(device)
        start = time.perf_counter()
        o = regard.attention(*inputs, causal=True, window=(511, None))
        middle = time.perf_counter()
        torch.autograd.grad(o, inputs, d_o)
        times[f"forward, head dim {dim}"] = (middle - start) * 1e3
        times[f"backward, head dim {dim}"] = (time.perf_counter() - middle) * 1e3
    return times


def in_fresh_process(device: str, cache: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_call_milliseconds, device, cache).result()


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.host", description=__doc__).parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print(f"\n{'eager forward':44}host us")
    for name, us in eager_microseconds(device).items():
        print(f"{name:44}{us:7.1f}", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        empty, filled = in_fresh_process(device, cache), in_fresh_process(device, cache)
    print(f"\n{'first call of a process, ms':32}{'empty cache':>12}{'filled cache':>14}")
    for name, ms in empty.items():
        print(f"{name:32}{ms:12.1f}{filled[name]:14.1f}")


if __name__ == "__main__":
    main()
