"""The prefill of BERT and of a small Llama on the CPU, with and without the switch. The weights are random."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import regard
from bench.arguments import positive
from bench.cpu import DTYPES, check_agreement, path_of, race
from bench.cpu_leads import CLOCKS


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    heads_kv: int
    dim: int
    inner: int
    batch: int
    tokens: int

    @property
    def width(self) -> int:
        return self.heads * self.dim


class Attention(nn.Module):
    """A causal one has rotary positions."""

    def __init__(self, shape: Shape, causal: bool) -> None:
        super().__init__()
        self.shape, self.causal = shape, causal
        widths = (shape.width, shape.heads_kv * shape.dim, shape.heads_kv * shape.dim, shape.width)
        self.q, self.k, self.v, self.out = (nn.Linear(shape.width, width, bias=not causal) for width in widths)
        angles = torch.arange(shape.tokens)[:, None] * 10000 ** -torch.arange(0, 1, 2 / shape.dim).repeat(2)
        self.cos, self.sin = (nn.Parameter(values) for values in (angles.cos(), angles.sin()))

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.shape.dim)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        if self.causal:
            q, k = self.rotate(q), self.rotate(k)
        o = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=q.shape != k.shape)
        return self.out(o.transpose(1, 2).flatten(2))


class BertLayer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention = Attention(shape, causal=False)
        self.mlp = nn.Sequential(nn.Linear(shape.width, shape.inner), nn.GELU(), nn.Linear(shape.inner, shape.width))
        self.first_norm, self.second_norm = nn.LayerNorm(shape.width), nn.LayerNorm(shape.width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first_norm(x + self.attention(x))
        return self.second_norm(x + self.mlp(x))


class LlamaLayer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention = Attention(shape, causal=True)
        self.gate, self.up = (nn.Linear(shape.width, shape.inner, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.inner, shape.width, bias=False)
        self.first_norm, self.second_norm = nn.RMSNorm(shape.width), nn.RMSNorm(shape.width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first_norm(x))
        y = self.second_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


# The layers alone, without embeddings or a head.
MODELS = {
    "BERT-base": (BertLayer, Shape(12, 12, 12, 64, 3072, batch=1, tokens=512)),
    "Llama, 4 layers of 1,024": (LlamaLayer, Shape(4, 16, 4, 64, 2816, batch=1, tokens=2048)),
}


def prefill_seconds(model: nn.Module, x: Tensor, rounds: int, clock: str) -> dict[str, float]:
    def prefill(switched: bool) -> Sequence[Tensor]:
        with torch.no_grad(), regard.use_in_torch(switched):
            return [model(x)]

    calls = {"regard": lambda: prefill(True), "torch": lambda: prefill(False)}
    check_agreement(calls)
    return race(calls, rounds, warm_up=0, clock=CLOCKS[clock])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu_models", description=__doc__)
    parser.add_argument("--threads", type=positive, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine")
    options = parser.parse_args()
    torch.manual_seed(0)

    print(f"{options.dtype}, {path_of(options.dtype)} path. Columns: ms with the switch, ms without, lead.")
    for name, (layer, shape) in MODELS.items():
        model = nn.Sequential(*(layer(shape) for _ in range(shape.layers))).to(DTYPES[options.dtype])
        x = torch.randn(shape.batch, shape.tokens, shape.width, dtype=DTYPES[options.dtype])
        for threads in options.threads:
            torch.set_num_threads(threads)
            seconds = prefill_seconds(model, x, options.rounds, options.clock)
            ours, theirs = seconds["regard"], seconds["torch"]
            label = f"{name}, {shape.tokens} tokens, {threads} threads"
            print(f"  {label:52}{ours * 1e3:10.1f}{theirs * 1e3:10.1f}{theirs / ours:7.2f}", flush=True)


if __name__ == "__main__":
    main()
