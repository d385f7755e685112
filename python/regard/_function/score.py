"""Traces a score function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regard._function.graph import SCORE, Graph, Program, Value
from regard._function.trace import indices, on_device, record

ScoreFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def trace_score(function: ScoreFunction, q: Any, k: Any) -> Program:
    if not callable(function):
        raise ValueError(f"score is a {type(function)}, but it must be a function of (score, b, h, q, k)")
    for name, x in (("q", q), ("k", k)):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} is a {type(x)}, but it must be a torch.Tensor")
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    graph = Graph(dtype)
    learned = q if q.requires_grad else k if k.requires_grad else None
    result = record(function, graph, [graph.node(SCORE, dtype, learned=True), *indices(graph)], q.device, learned)
    if not isinstance(result, (Value, int, float)):
        raise ValueError(f"the score function returns {type(result)}, but it must return one number")
    program = graph.program(graph.converted(result, dtype))
    return Program([on_device(q.device, array, "score", "q") for array in program.arrays], *program[1:])
