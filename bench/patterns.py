"""The masks and score functions that a row's `pattern` names. The first two kinds are written as for FlexAttention."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Mask = Callable[[Any, Any, Tensor, Tensor], Tensor]  # of a batch entry, a head, a query and a key
ScoreMaker = Callable[..., Callable[[Any, Any, Any, Tensor, Tensor], Tensor]]  # a score comes before those four

PER_HEAD = {"chosen_blocks"}


def evaluate(visible: Mask, heads: int, tokens: int, device: str) -> Tensor:
    """A mask at every pair: [1, heads, tokens, tokens]."""
    at = torch.arange(tokens, device=device, dtype=torch.int32)
    seen = torch.empty(1, heads, tokens, tokens, device=device, dtype=torch.bool)
    for head in range(heads):
        for first in range(0, tokens, 1024):
            seen[0, head, first : first + 1024] = visible(0, head, at[first : first + 1024, None], at)
    return seen


def everything(b: Any, h: Any, q: Tensor, k: Tensor) -> Tensor:
    return k >= 0


def causal(b: Any, h: Any, q: Tensor, k: Tensor) -> Tensor:
    return k <= q


def _runs(tokens: int, draw: Callable[[int], int]) -> Tensor:
    """Each token's run number, for runs whose lengths `draw` gives."""
    lengths: list[int] = []
    while sum(lengths) < tokens:
        lengths.append(draw(len(lengths)))
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[:tokens].int()


def prefix_lm(tokens: int, heads: int, device: str, prefix: int) -> Mask:
    return lambda b, h, q, k: (k <= q) | (k < prefix)


def documents(tokens: int, heads: int, device: str, mean: int) -> Mask:
    r = random.Random(mean)
    document = _runs(tokens, lambda _: 1 + int(r.expovariate(1 / mean))).to(device)
    return lambda b, h, q, k: (k <= q) & (document[q] == document[k])


def sink_window(tokens: int, heads: int, device: str, first: int, left: int) -> Mask:
    return lambda b, h, q, k: (k <= q) & ((q - k <= left) | (k < first))


def shared_prompt(tokens: int, heads: int, device: str, prompt: int, answers: int, answer: int) -> Mask:
    """Several answers follow one prompt. Each sees the prompt and itself."""
    r = random.Random(prompt)
    part = _runs(tokens, lambda n: r.randint(answer // 2, answer * 3 // 2) if n % (answers + 1) else prompt).to(device)
    prompt_of = part - part % (answers + 1)
    return lambda b, h, q, k: (k <= q) & ((part[k] == part[q]) | (part[k] == prompt_of[q]))


def images(tokens: int, heads: int, device: str, image: int, left: int) -> Mask:
    """A causal window over text, in which each image's tokens all see each other."""
    r = random.Random(image)
    part = _runs(tokens, lambda n: image if n % 2 else r.randint(20, 600)).to(device)
    return lambda b, h, q, k: ((k <= q) & (q - k <= left)) | ((part[q] == part[k]) & (part[q] % 2 == 1))


def block_diffusion(tokens: int, heads: int, device: str, block: int) -> Mask:
    """A noised copy, then the clean text. A noised block sees itself and the clean blocks before it."""
    half = tokens // 2

    def visible(b: Any, h: Any, q: Tensor, k: Tensor) -> Tensor:
        of_q, of_k = q % half // block, k % half // block
        return ((q < half) & (k < half) & (of_q == of_k)) | (
            (k >= half) & ((of_k < of_q) | ((q >= half) & (of_k == of_q)))
        )

    return visible


def neighbourhood(tokens: int, heads: int, device: str, width: int, reach: int) -> Mask:
    """The pixels within `reach` rows and columns, in an image that is stored row by row."""
    return lambda b, h, q, k: ((q // width - k // width).abs() <= reach) & ((q % width - k % width).abs() <= reach)


def video_tiles(tokens: int, heads: int, device: str, tile: int, rows: int, columns: int) -> Mask:
    """The 3 x 3 x 3 tiles around a token's own, in a video that is stored tile by tile."""

    def near(x: Tensor, y: Tensor) -> Tensor:
        return (x - y).abs() <= 1

    def visible(b: Any, h: Any, q: Tensor, k: Tensor) -> Tensor:
        a, c = q // tile, k // tile
        return (
            near(a % columns, c % columns)
            & near(a // columns % rows, c // columns % rows)
            & near(a // (rows * columns), c // (rows * columns))
        )

    return visible


def chosen_blocks(tokens: int, heads: int, device: str, block: int, kept: int) -> Mask:
    """Each head's each block of queries sees `kept` random blocks of keys."""
    count = -(-tokens // block)
    chosen = (torch.rand(heads, count, count, generator=torch.Generator().manual_seed(kept)).argsort(-1) < kept).to(
        device
    )
    return lambda b, h, q, k: chosen[h, q // block, k // block]


def dilated(tokens: int, heads: int, device: str, step: int, left: int) -> Mask:
    return lambda b, h, q, k: (k <= q) & (q - k <= left) & ((q - k) % step == 0)


# A score pattern gives its learned tensors, and a function from them to the score function. The row's window applies.


def capped_alibi(tokens: int, heads: int, device: str, cap: int) -> tuple[list[Tensor], ScoreMaker]:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    return [], lambda: lambda s, b, h, q, k: cap * torch.tanh(s / cap) + slopes[h] * (k - q)


def relative_table(tokens: int, heads: int, device: str, reach: int) -> tuple[list[Tensor], ScoreMaker]:
    initial = torch.randn(heads, 2 * reach + 1, generator=torch.Generator().manual_seed(0)).to(device)
    return [initial], lambda table: lambda s, b, h, q, k: s + table[h, (k - q).clamp(-reach, reach) + reach]


def forgetting(tokens: int, heads: int, device: str) -> tuple[list[Tensor], ScoreMaker]:
    """Each token discounts all before it. The query's own term cancels in the softmax."""
    initial = torch.rand(heads, tokens, generator=torch.Generator().manual_seed(0)).to(device).cumsum(1) / 256
    return [initial], lambda gates: lambda s, b, h, q, k: s + gates[h, k]


def alibi(tokens: int, heads: int, device: str) -> tuple[list[Tensor], ScoreMaker]:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    return [], lambda: lambda s, b, h, q, k: s + slopes[h] * (k - q)


def log_distance(tokens: int, heads: int, device: str) -> tuple[list[Tensor], ScoreMaker]:
    """KERPLE: each head learns the size and the rate of a penalty."""
    initial = list(0.5 + torch.rand(2, heads, generator=torch.Generator().manual_seed(0)).to(device))
    return initial, lambda size, rate: lambda s, b, h, q, k: s - size[h] * torch.log1p(rate[h] * (q - k).abs())


def image_table(tokens: int, heads: int, device: str, width: int) -> tuple[list[Tensor], ScoreMaker]:
    """A learned term for each offset in rows and columns, in an image that is stored row by row."""
    height = -(-tokens // width)
    initial = torch.randn(heads, 2 * height, 2 * width, generator=torch.Generator().manual_seed(0)).to(device)
    return [
        initial
    ], lambda table: lambda s, b, h, q, k: s + table[h, q // width - k // width + height, q % width - k % width + width]


def query_gain(tokens: int, heads: int, device: str) -> tuple[list[Tensor], ScoreMaker]:
    """Scalable softmax: a learned factor for each head, times the logarithm of the query's position."""
    initial = 0.1 + 0.1 * torch.rand(heads, generator=torch.Generator().manual_seed(0)).to(device)
    return [initial], lambda gain: lambda s, b, h, q, k: s * gain[h] * torch.log(q + 2.0)


def squashed(tokens: int, heads: int, device: str) -> tuple[list[Tensor], ScoreMaker]:
    """A cap that needs no tanh."""
    return [], lambda: lambda s, b, h, q, k: s / (1 + s.abs() / 8)


# A padding pattern gives the boolean attn_mask of a batch whose sequences fill from a quarter to all of their rows.


def padding(tokens: int, batch: int, device: str) -> Tensor:
    r = random.Random(batch)
    lengths = torch.tensor([r.randint(max(1, tokens // 4), tokens) for _ in range(batch)], device=device)
    return (torch.arange(tokens, device=device) < lengths[:, None])[:, None, None]


def left_padding(tokens: int, batch: int, device: str) -> Tensor:
    return padding(tokens, batch, device).flip(-1)


def causal_padding(tokens: int, batch: int, device: str) -> Tensor:
    at = torch.arange(tokens, device=device)
    return padding(tokens, batch, device) & (at <= at[:, None])
