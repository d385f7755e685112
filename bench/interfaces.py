"""The wall time of a causal call through each interface, eager and compiled, on a tiny problem and a large one.

All read the same memory, and their results must agree. The tiny problem shows the host's time, and the large one the
kernels'.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import regard
import regard.transformers
from bench.arguments import positive
from bench.cpu import check_agreement, race
from bench.host import synchronize
from bench.patterns import causal
from regard import flash_attn, flex
from tests.harness import binding, layout
from tests.harness.backends import shared_library
from tests.harness.case import Case

Step = Callable[[], Sequence[Tensor]]  # gives o, or the gradients of q, k and v

PASSES = {"fwd": False, "fwd+bwd": True}
DTYPES = {"cuda": ("bf16", torch.bfloat16), "cpu": ("f32", torch.float32)}


class Problem(NamedTuple):
    shape: tuple[int, int, int, int]  # batch, tokens, heads and dim
    calls: int  # in a turn, one after the other with no wait


PROBLEMS = {
    "cuda": {"tiny": Problem((1, 128, 2, 64), 100), "large": Problem((2, 8192, 16, 128), 8)},
    "cpu": {"tiny": Problem((1, 8, 2, 64), 20), "large": Problem((1, 512, 4, 64), 2)},
}


@dataclass(frozen=True)
class Interface:
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    takes_heads_first: bool = True
    gives_heads_first: bool = True
    switched: bool = False


def interfaces(tokens: int, device: str) -> dict[str, Interface]:
    """Each has a lambda of its own, since torch.compile keeps its graphs by code object."""
    mask = flex.create_block_mask(causal, None, None, tokens, tokens, device)
    layer, attend_layer = SimpleNamespace(is_causal=True), transformers.AttentionInterface()["regard"]
    return {
        "regard.attention": Interface(lambda q, k, v: regard.attention(q, k, v, causal=True), False, False),
        "regard.scaled_dot_product_attention": Interface(
            lambda q, k, v: regard.scaled_dot_product_attention(q, k, v, is_causal=True)
        ),
        "torch's SDPA under the switch": Interface(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), switched=True
        ),
        "regard.flash_attn": Interface(lambda q, k, v: flash_attn.flash_attn_func(q, k, v, causal=True), False, False),
        "regard.flex": Interface(lambda q, k, v: flex.flex_attention(q, k, v, block_mask=mask)),
        "regard.transformers": Interface(lambda q, k, v: attend_layer(layer, q, k, v, None)[0], True, False),
        "torch's SDPA": Interface(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)),
    }


def _swapped(x: Tensor, swaps: bool) -> Tensor:
    return x.transpose(1, 2) if swaps else x


@dataclass(frozen=True)
class Contender:
    step: Step
    heads_first: bool = False  # in what the step gives
    switched: bool = False

    def results(self) -> list[Tensor]:
        with regard.use_in_torch(self.switched):
            return [_swapped(x, self.heads_first) for x in self.step()]


def through_torch(interface: Interface, tensors: Sequence[Tensor], trains: bool, backend: str | None) -> Contender:
    """A backend is torch.compile's."""
    attend = interface.attend
    if backend:
        attend = torch.compile(attend, backend=backend, fullgraph=True, dynamic=False)
    inputs = [_swapped(x, interface.takes_heads_first).detach().requires_grad_(trains) for x in tensors[:3]]
    if not trains:
        return Contender(lambda: (attend(*inputs),), interface.gives_heads_first, interface.switched)
    # A compiled backward makes it contiguous, and torch 2.11's cuDNN backward is wrong once dO's strides have changed.
    d_o = _swapped(tensors[3], interface.gives_heads_first).contiguous()
    return Contender(
        lambda: torch.autograd.grad(attend(*inputs), inputs, d_o), interface.takes_heads_first, interface.switched
    )


def through_c(tensors: Sequence[Tensor], trains: bool) -> Contender:
    """By ctypes. As in a C program, the plans, the outputs and the workspace are made once."""
    q = tensors[0]
    batch, tokens, heads, dim = q.shape
    case = Case(q=tokens, batch=batch, heads=heads, dim=dim, dtype=DTYPES[q.device.type][0], causal=True, lse=trains)
    memory = dict(zip(("q", "k", "v", "d_o"), tensors, strict=True))
    memory |= {name: torch.empty_like(q) for name in ("o", "dq", "dk", "dv")}
    memory["lse"] = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    addresses = {name: x.data_ptr() for name, x in memory.items()}
    device_type = binding.CUDA if q.is_cuda else binding.CPU
    problem, passes = layout.describe(case, layout.lay_out(case), addresses, device_type=device_type)
    runs = []
    for name, args in passes.items():
        plan = binding.Plan(shared_library(), problem, args)
        workspace = memory[f"{name} workspace"] = q.new_empty(plan.workspace_size(problem), dtype=torch.uint8)
        args.run.workspace, args.run.workspace_bytes = workspace.data_ptr(), len(workspace)
        args.run.stream = torch.cuda.current_stream().cuda_stream if q.is_cuda else None
        args.run.threads = torch.get_num_threads()
        runs.append(partial(plan.run, problem, args))
    wanted = ("dq", "dk", "dv") if trains else ("o",)

    def step() -> list[Tensor]:
        for run in runs:
            run()
        return [memory[name] for name in wanted]

    return Contender(step)


def microseconds(contenders: dict[str, Contender], device: str, calls: int, rounds: int) -> dict[str, float]:
    """Of one call. The clock stands still while the switch turns, and for the first call after that."""
    seconds = 0.0

    def turn(contender: Contender) -> Any:
        nonlocal seconds
        with regard.use_in_torch(contender.switched):
            contender.step()
            synchronize(device)
            start = time.perf_counter()
            for _ in range(calls):
                contender.step()
            synchronize(device)
            seconds += time.perf_counter() - start

    turns = {name: partial(turn, contender) for name, contender in contenders.items()}
    return {name: each / calls * 1e6 for name, each in race(turns, rounds, 1, lambda: seconds).items()}


def time_column(problem: Problem, trains: bool, device: str, options: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    tensors = [torch.randn(problem.shape, device=device, dtype=DTYPES[device][1]) for _ in range(4)]
    contenders = {"C": through_c(tensors, trains)}
    for name, interface in interfaces(problem.shape[1], device).items():
        contenders[name] = through_torch(interface, tensors, trains, None)
        contenders[f"{name}, compiled"] = through_torch(interface, tensors, trains, options.backend)
    check_agreement({"regard" if name == "C" else name: each.results for name, each in contenders.items()})
    return microseconds(contenders, device, problem.calls, options.rounds)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.interfaces", description=__doc__)
    parser.add_argument("--problems", choices=PROBLEMS["cuda"], nargs="+", default=list(PROBLEMS["cuda"]))
    parser.add_argument("--backend", default="inductor", help="of torch.compile; default: inductor")
    parser.add_argument("--rounds", type=positive, default=7, help="default: 7")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    problems = {name: PROBLEMS[device][name] for name in options.problems}
    shapes = ", ".join(f"{name} is {list(problem.shape)}" for name, problem in problems.items())
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print(f"causal, {DTYPES[device][0]}; as [batch, tokens, heads, dim], {shapes}", flush=True)
    columns = {
        f"{name} {passes}": time_column(problem, trains, device, options)
        for name, problem in problems.items()
        for passes, trains in PASSES.items()
    }
    print(f"\n{'wall us of a call':46}" + "".join(f"{title:>15}" for title in columns))
    for name in next(iter(columns.values())):
        print(f"{name:46}" + "".join(f"{column[name]:15.1f}" for column in columns.values()))


if __name__ == "__main__":
    main()
