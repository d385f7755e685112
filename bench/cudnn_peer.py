"""cuDNN through the graphs of nvidia-cudnn-frontend, which take windows, packing, pages and FP8.

The same graphs run on its closed engines and on the frontend's open ones, which it calls FROST.
"""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.contenders import Call, Contender, by_autograd
from bench.problem import Problem, int32
from bench.shapes import MASKS, Shape

# The FP8 kernels round the probabilities and o to FP8. These scales keep both clear of its subnormals.
FP8_SCALES = {"descale_q": 1, "descale_k": 1, "descale_v": 1, "descale_s": 1 / 256, "scale_s": 256, "scale_o": 64}
TYPES = {"bf16": "BFLOAT16", "fp16": "HALF", "e4m3": "FP8_E4M3", "e5m2": "FP8_E5M2"}
TOKEN_ROUNDING = 64  # a packed backward's workspace is sized for whole tiles


def _widths(shape: Shape) -> dict[str, tuple[int, int]]:
    """The heads and the head dim of each tensor that has a token axis."""
    q, k, v = (shape.heads_q, shape.dim_qk), (shape.heads_kv, shape.dim_qk), (shape.heads_kv, shape.dim_v)
    o = (shape.heads_q, shape.dim_v)
    return {"q": q, "k": k, "v": v, "o": o, "stats": (shape.heads_q, 1), "dO": o, "dQ": q, "dK": k, "dV": v}


def _is_packed(shape: Shape, name: str) -> bool:
    return bool(shape.lengths) and not (shape.page_size and name in ("k", "v"))


class Graph:
    """One pass of one row as a cuDNN graph. `nodes` holds its tensors by the names that `Cudnn.bind` fills."""

    def __init__(self, frontend: Any, shape: Shape, pass_: str, frost: bool, **device: Any) -> None:
        self._frontend, self._shape, self._frost, self._types = frontend, shape, frost, frontend.data_type
        self._io = getattr(self._types, TYPES[shape.dtype])
        self.nodes: dict[str, Any] = {}
        self.graph = frontend.pygraph(
            io_data_type=self._io,
            intermediate_data_type=self._types.FLOAT,
            compute_data_type=self._types.FLOAT,
            **device,
        )
        options = {name: self._input(name) for name in "qkv"} | self._band() | self._lengths()
        options["attn_scale"] = shape.dim_qk**-0.5
        if pass_ != "fwd":
            self._backward(options, deterministic=pass_ == "bwd-det")
        elif shape.fp8:
            self._fp8_forward(options)
        else:
            o, stats = self.graph.sdpa(generate_stats=shape.training, **options)
            self._output("o", o)
            if shape.training:
                self._output("stats", stats)
        self.graph.validate()

    def build(self) -> None:
        self.graph.build_operation_graph()
        self.graph.create_execution_plans([self._frontend.heur_mode.A, self._frontend.heur_mode.FALLBACK])
        is_open = [self.graph._engine_for(plan) is not None for plan in self.graph.plans]
        if self._frost not in is_open:
            raise NotImplementedError("none of these engines offers a plan")
        self.graph.select_plan(is_open.index(self._frost))
        self.graph.check_support()
        self.graph.build_plans()

    def _backward(self, options: dict[str, Any], deterministic: bool) -> None:
        options |= {name: self._input(name) for name in ("o", "dO", "stats")}
        if self._shape.lengths:
            tokens = -(-self._shape.tokens_q // TOKEN_ROUNDING) * TOKEN_ROUNDING
            options |= {"max_total_seq_len_q": tokens, "max_total_seq_len_kv": tokens}
        gradients = self.graph.sdpa_backward(use_deterministic_algorithm=deterministic, **options)
        for name, node in zip(("dQ", "dK", "dV"), gradients, strict=True):
            self._output(name, node)

    def _fp8_forward(self, options: dict[str, Any]) -> None:
        options |= {name: self._array(name, 1, self._types.FLOAT) for name in FP8_SCALES}
        o, _, amax_s, amax_o = self.graph.sdpa_fp8(generate_stats=False, **options)
        self._output("o", o)
        for name, node in ({"amax_o": amax_o} | ({} if self._frost else {"amax_s": amax_s})).items():
            node.set_output(True).set_dim([1] * 4).set_stride([1] * 4).set_data_type(self._types.FLOAT)
            self.nodes[name] = node

    def _band(self) -> dict[str, Any]:
        """Says no more than the row needs, since a mask that hides nothing can cost cuDNN its best kernel."""
        shape, band = self._shape, {}
        prefix = "" if shape.fp8 else "diagonal_band_"
        if 0 <= shape.window_left < shape.seq_kv - 1:
            band[f"{prefix}left_bound"] = shape.window_left + 1
        if 0 <= shape.window_right < shape.seq_q - 1:
            band[f"{prefix}right_bound"] = shape.window_right
        if band and shape.query_lengths != shape.key_lengths:
            band.setdefault(f"{prefix}right_bound", shape.seq_q - 1)  # it aligns bottom-right only with this bound
            band["diagonal_alignment"] = self._frontend.diagonal_alignment.BOTTOM_RIGHT
        return band

    def _lengths(self) -> dict[str, Any]:
        shape = self._shape
        if not shape.lengths and not shape.page_size:
            return {}
        options = {name: self._array(name, shape.batch, self._types.INT32) for name in ("seq_len_q", "seq_len_kv")}
        if shape.page_size:
            pages = shape.pages_per_sequence
            for name in ("paged_attention_k_table", "paged_attention_v_table"):
                options[name] = self.nodes[name] = self.graph.tensor(
                    dim=[shape.batch, 1, pages, 1], stride=[pages, pages, 1, 1], data_type=self._types.INT32
                )
            options["paged_attention_max_seq_len_kv"] = pages * shape.page_size
        return options | {"use_padding_mask": True}

    def _array(self, name: str, count: int, data_type: Any) -> Any:
        self.nodes[name] = self.graph.tensor(dim=[count, 1, 1, 1], stride=[1, 1, 1, 1], data_type=data_type)
        return self.nodes[name]

    def _layout(self, name: str) -> tuple[list[int], list[int], Any]:
        """cuDNN's axes are BHSD whatever the order in memory. Packed tensors declare their longest sequence."""
        shape = self._shape
        heads, dim = _widths(shape)[name]
        batch, tokens = shape.batch, shape.seq_kv if name in ("k", "v", "dK", "dV") else shape.seq_q
        if shape.page_size and name in ("k", "v"):
            batch, tokens = shape.page_count, shape.page_size
        step = shape.dim_qk if shape.mla and name == "v" else dim
        stride = [tokens * heads * step, step, heads * step, 1]
        if name == "stats" and not shape.lengths:
            stride = [tokens * heads, tokens, 1, 1]
        return [batch, heads, tokens, dim], stride, self._types.FLOAT if name == "stats" else self._io

    def _input(self, name: str) -> Any:
        dim, stride, data_type = self._layout(name)
        return self._register(name, self.graph.tensor(dim=dim, stride=stride, data_type=data_type))

    def _output(self, name: str, node: Any) -> None:
        dim, stride, data_type = self._layout(name)
        node.set_output(True).set_dim(dim).set_stride(stride).set_data_type(data_type)
        self._register(name, node)

    def _register(self, name: str, node: Any) -> Any:
        if _is_packed(self._shape, name):
            node.set_ragged_offset(self._array(f"{name}_offsets", self._shape.batch + 1, self._types.INT64))
        self.nodes[name] = node
        return node


def graph_tensors(problem: Problem, pass_: str) -> dict[str, Tensor]:
    """All that a pass's graph, and the forward before it, may read or write, by the names of `Graph.nodes`."""
    shape, device = problem.shape, problem.q.device
    tensors = {"q": problem.q, "k": problem.k, "v": problem.v, "dO": problem.d_o, "o": torch.empty_like(problem.d_o)}
    if pass_ != "fwd":
        tensors |= {f"d{name.upper()}": torch.empty_like(tensors[name]) for name in "qkv"}
    if shape.lengths:
        tensors["stats"] = torch.zeros(shape.tokens_q + TOKEN_ROUNDING, shape.heads_q, 1, device=device)[
            : shape.tokens_q
        ]
    else:
        tensors["stats"] = torch.zeros(shape.batch, shape.heads_q, shape.seq_q, 1, device=device).transpose(1, 2)
    for name, tensor in list(tensors.items()):
        if problem.cu_seqlens is not None and _is_packed(shape, name):
            tensors[f"{name}_offsets"] = (problem.cu_seqlens.long() * tensor.stride(0)).view(-1, 1, 1, 1)
        else:
            tensors[name] = tensor.transpose(1, 2)
    if shape.fp8:
        scalars = FP8_SCALES | {"amax_s": 0, "amax_o": 0}
        tensors |= {name: torch.full((1, 1, 1, 1), float(value), device=device) for name, value in scalars.items()}
    if shape.lengths or shape.page_size:
        tensors["seq_len_q"] = int32(shape.query_lengths, device).view(-1, 1, 1, 1)
        tensors["seq_len_kv"] = int32(shape.key_lengths, device).view(-1, 1, 1, 1)
    if problem.page_table is not None:
        for name in ("paged_attention_k_table", "paged_attention_v_table"):
            tensors[name] = problem.page_table.clone().view(shape.batch, 1, -1, 1)
    return tensors


def intervals(seen: Tensor) -> Tensor:
    """[heads, queries, keys] booleans as [heads, ends, queries]: where each query's keys turn hidden, seen, hidden."""
    _, queries, keys = seen.shape
    places, ends = torch.arange(keys + 1, device=seen.device, dtype=torch.int32), []
    for rows in seen.flatten(0, 1).split(1024):
        edges = F.pad(rows, (1, 0), value=True) != F.pad(rows, (0, 1), value=False)
        ends.append(torch.where(edges, places, keys).topk(int(edges.sum(1).max()), largest=False).values)
    most = max(part.shape[1] for part in ends) | 1
    padded = torch.cat([F.pad(part, (0, most - part.shape[1]), value=keys) for part in ends])
    return padded.view(-1, queries, most).transpose(1, 2)


class Cudnn(Contender):
    def __init__(self, frost: bool = False) -> None:
        self._frontend = importlib.import_module("cudnn")
        self._handle = self._frontend.create_handle()
        self._frost = frost
        self._graphs: dict[tuple[Shape, bool, str], Graph] = {}

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape = problem.shape
        if self._frost and shape.pattern in MASKS:
            flex = importlib.import_module("cudnn.flex_attention")
            ends = intervals(problem.seen[0]).repeat(1, 1, shape.batch).contiguous()
            plan = flex.create_mask_plan(ends, problem.q, problem.k, problem.v, build_backward=True)
            options = {"mask_plan": plan, "deterministic": pass_ == "bwd-det"}
            return by_autograd(problem, pass_, lambda q, k, v: flex.flex_attn_func(q, k, v, **options))
        if shape.pattern or shape.dtype == "fp32":
            raise NotImplementedError("its graphs are timed with neither a pattern nor fp32")
        if shape.cache_dtype:
            raise NotImplementedError("it needs one dtype for q, k and v")
        tensors = graph_tensors(problem, pass_)
        forward = self._call(shape, "fwd", tensors, ["o"])
        if pass_ == "fwd":
            return Call(forward.run, FP8_SCALES["scale_o"], "writes o in FP8") if shape.fp8 else forward
        forward.run()
        return self._call(shape, pass_, tensors, ["dQ", "dK", "dV"])

    def _graph(self, shape: Shape, pass_: str) -> Graph:
        key = shape, shape.training, pass_
        if key not in self._graphs:
            try:
                graph = Graph(self._frontend, shape, pass_, self._frost, handle=self._handle)
                graph.build()
            except self._frontend.cudnnGraphNotSupportedError as error:
                raise NotImplementedError(str(error)) from None
            self._graphs[key] = graph
        return self._graphs[key]

    def _call(self, shape: Shape, pass_: str, tensors: dict[str, Tensor], written: list[str]) -> Call:
        graph = self._graph(shape, pass_)
        workspace = tensors["q"].new_empty(max(1, graph.graph.get_workspace_size()), dtype=torch.uint8)
        pack = {node: tensors[name] for name, node in graph.nodes.items()}
        outputs = [tensors[name] if shape.lengths else tensors[name].transpose(1, 2) for name in written]

        def run() -> list[Tensor]:
            self._frontend.set_stream(handle=self._handle, stream=torch.cuda.current_stream().cuda_stream)
            graph.graph.execute(pack, workspace, handle=self._handle)
            return outputs

        return Call(run)


class Frost(Cudnn):
    """The open engines. A mask function reaches their flex_attention as intervals."""

    def __init__(self) -> None:
        super().__init__(frost=True)
