"""The interface of a contender, and Regard behind it. A contender declines by raising NotImplementedError."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from bench.baseline import import_build
from bench.problem import Problem
from bench.shapes import MASKS


@dataclass
class Call:
    """`run` launches one pass's work and nothing else. It returns (o,) or (dq, dk, dv), times `scale`."""

    run: Callable[[], Sequence[Tensor]]
    scale: float = 1
    note: str = ""


class Contender(Protocol):
    def bind(self, problem: Problem, pass_: str) -> Call:
        """For a backward, this runs the forward on the current stream.

        Each pass is bound and run twice. The first time may compile; the second holds up every other row.
        """


def by_autograd(problem: Problem, pass_: str, function: Callable[..., Tensor], *more: Tensor) -> Call:
    """A pass of function(q, k, v, *learned, *more), which returns o. Every argument's gradient is part of the work."""
    inputs = [problem.q, problem.k, problem.v, *problem.learned, *more]
    if pass_ == "fwd":
        return Call(lambda: [function(*inputs)])
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    o = function(*leaves)
    return Call(lambda: torch.autograd.grad(o, leaves, problem.d_o, retain_graph=True)[:3])


def heads_first(problem: Problem, pass_: str, function: Callable[..., Tensor]) -> Call:
    """As `by_autograd`, for a function with the axes of torch's and with no switch for determinism."""
    if pass_ == "bwd-det":
        raise NotImplementedError("this interface has no option for a deterministic backward")

    def attend(q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
        return function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *learned).transpose(1, 2)

    return by_autograd(problem, pass_, attend)


class Regard(Contender):
    def __init__(self, engine: str | None = None, package: Path | None = None) -> None:
        """`package` is another build's, to time in place of the one that Python imports."""
        self._regard = import_build(package) if package else importlib.import_module("regard")
        self._engine = engine

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape, regard = problem.shape, self._regard
        features: dict[str, Any] = {"softcap": problem.softcap, "alibi_slopes": problem.alibi_slopes}
        features |= {"sinks": problem.sinks} | ({"batch_invariant": True} if shape.variation == "invariant" else {})
        # Only regard.attention has a place for an engine, a feature or determinism.
        extras = (
            self._engine or problem.score or pass_ == "bwd-det" or any(value is not None for value in features.values())
        )
        if shape.interface == "sdpa" and shape.fits_sdpa and not extras:
            sdpa, flags = regard.scaled_dot_product_attention, {"is_causal": shape.causal, "enable_gqa": True}
            return heads_first(problem, pass_, lambda q, k, v, bias=problem.bias: sdpa(q, k, v, bias, **flags))
        options: dict[str, Any] = features | {"window": shape.window, "bias": problem.bias, "engine": self._engine}
        if shape.pattern in MASKS and hasattr(regard, "Mask"):  # a baseline without one gets the pairs as a bias
            sizes = None, shape.heads_q, shape.seq_q, shape.seq_kv
            options |= {"bias": None, "mask": regard.Mask.from_function(problem.visible, *sizes, problem.q.device)}
        if problem.score:
            options["score"] = problem.score(*problem.learned)
        if shape.lengths:
            cu_seqlens_kv = None if shape.page_size else problem.cu_seqlens
            options |= {"cu_seqlens_q": problem.cu_seqlens, "cu_seqlens_kv": cu_seqlens_kv}
            options |= {"max_seqlen_q": shape.seq_q, "max_seqlen_kv": shape.seq_kv}
        if shape.page_size:
            options |= {"page_table": problem.page_table, "seqlens_kv": problem.seqlens_kv}
        if pass_ != "fwd":
            options["deterministic"] = pass_ == "bwd-det"
            sinks = [] if problem.sinks is None else [problem.sinks]
            count = len(problem.learned)

            def attend(q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Any:
                given: dict[str, Any] = {"sinks": learned[count]} if sinks else {}
                if problem.score:
                    given["score"] = problem.score(*learned[:count])
                elif count:
                    given["bias"] = learned[0]
                return regard.attention(q, k, v, **options | given)

            return by_autograd(problem, pass_, attend, *sinks)
        inputs = problem.q, problem.k, problem.v
        engine = regard.explain(*inputs, **options).engine or ""
        if shape.training:
            return Call(lambda: regard.attention(*inputs, return_lse=True, **options)[:1], note=engine)
        return Call(lambda: (regard.attention(*inputs, **options),), note=engine)
