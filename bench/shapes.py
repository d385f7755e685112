"""The problems of a shapes file, and the work that each holds."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.sheet import SheetError, read_sheet

SHAPES = Path(__file__).with_name("shapes.csv")
PASSES = ("fwd", "bwd", "bwd-det")
SIZES = {"bf16": 2, "fp16": 2, "fp32": 4, "e4m3": 1, "e5m2": 1}
DTYPES = tuple(SIZES)
FEATURES = ("alibi", "sinks", "softcap")
VARIATIONS = ("plain", "fp16", "steep", "rising", "offset", "real", "invariant", *FEATURES)
REQUIRED = ("name", "batch", "heads_q", "seq_q", "dim_qk")
OPTIONAL = (
    *("suite", "passes", "dtype", "heads_kv", "seq_kv", "dim_v"),
    *("window_left", "window_right", "page_size", "lengths", "lengths_kv", "cache_dtype", "pattern", "interface"),
)
TOKEN_COUNTS = ("seq_q", "seq_kv", "window_left", "window_right")

# The functions of patterns.py by kind, each with the count of the numbers that it takes.
MASKS = {"prefix_lm": 1, "documents": 1, "sink_window": 2, "shared_prompt": 3, "images": 2, "block_diffusion": 1}
MASKS |= {"neighbourhood": 2, "video_tiles": 3, "chosen_blocks": 2, "dilated": 2}
SCORES = {"capped_alibi": 1, "relative_table": 1, "forgetting": 0, "alibi": 0, "log_distance": 0}
SCORES |= {"image_table": 1, "query_gain": 0, "squashed": 0}
PADDINGS = {"padding": 0, "left_padding": 0, "causal_padding": 0}
PATTERNS = MASKS | SCORES | PADDINGS | {"learned_bias": 0}


@dataclass(frozen=True)
class Shape:
    """One row. Rows are equal when they ask the same question, whatever they are called."""

    suite: str = field(compare=False)
    name: str = field(compare=False)
    passes: tuple[str, ...] = field(compare=False)
    dtype: str
    batch: int
    heads_q: int
    heads_kv: int
    seq_q: int
    seq_kv: int
    dim_qk: int
    dim_v: int
    window_left: int = -1  # -1 means no bound; the alignment is bottom-right
    window_right: int = -1
    page_size: int = 0
    lengths: tuple[int, ...] = ()
    lengths_kv: tuple[int, ...] = ()  # of a paged row whose sequences differ
    cache_dtype: str = ""  # of a paged row's k and v, if it is not q's
    pattern: str = ""  # a key of PATTERNS
    numbers: tuple[int, ...] = ()  # the pattern's
    interface: str = "attention"  # or "sdpa": Regard is called as torch's function is
    # The shares that a pattern's mask leaves. They are 1 until a Problem has counted them.
    seen_pairs: float = field(default=1, compare=False)
    seen_keys: float = field(default=1, compare=False)
    variation: str = "plain"
    origin: "Shape | None" = field(default=None, compare=False)  # the row that this one varies
    tensors: Path | None = None  # the data of the variation "real"

    def varied(self, variation: str, tensors: Path | None = None) -> "Shape":
        if variation == "plain":
            return self
        return replace(
            self,
            suite=f"{self.suite}+{variation}",
            dtype="fp16" if variation == "fp16" else self.dtype,
            variation=variation,
            origin=self,
            tensors=tensors if variation == "real" else None,
        )

    def asked_of(self, contender: str) -> "Shape":
        """No peer takes every feature, so a feature's cost is held against their times without it."""
        without = contender == "plain" or (
            contender not in ("regard", "baseline") and self.variation in (*FEATURES, "invariant")
        )
        return self.origin if self.origin and without else self

    @property
    def fp8(self) -> bool:
        return self.dtype in ("e4m3", "e5m2")

    @property
    def causal(self) -> bool:
        return self.window_left < 0 and self.window_right == 0

    @property
    def window(self) -> tuple[int | None, ...]:
        return tuple(None if bound < 0 else bound for bound in (self.window_left, self.window_right))

    @property
    def mla(self) -> bool:
        """Whether v is the first columns of k."""
        return (self.dim_qk, self.dim_v) == (576, 512)

    @property
    def flexible(self) -> bool:
        """Whether the pattern is a function of FlexAttention's kinds."""
        return self.pattern in MASKS or self.pattern in SCORES

    @property
    def fits_sdpa(self) -> bool:
        """Whether torch's signature can state the row's layout and window. Its diagonal is top-left."""
        band = self.window == (None, None) or (self.causal and self.seq_q == self.seq_kv)
        return band and not (self.lengths or self.page_size or self.fp8)

    @property
    def training(self) -> bool:
        """Whether the forward must also write the log-sum-exp that a backward needs."""
        return self.passes != ("fwd",)

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.seq_kv // self.page_size)

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return self.lengths or (self.seq_q,) * self.batch

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return self.lengths_kv or self.lengths or (self.seq_kv,) * self.batch

    @property
    def page_count(self) -> int:
        return sum(-(-length // self.page_size) for length in self.key_lengths)

    @property
    def tokens_q(self) -> int:
        return sum(self.lengths) or self.batch * self.seq_q

    def flop(self, pass_: str) -> int:
        """Counts the pairs that the mask leaves."""
        pairs = sum(count * self._pairs(*lengths) for lengths, count in self._sequences().items())
        width = self.dim_qk + self.dim_v if pass_ == "fwd" else 3 * self.dim_qk + 2 * self.dim_v
        return round(2 * width * self.heads_q * pairs * self.seen_pairs)

    def bytes(self, pass_: str) -> int:
        """Counts each input and output once, without keys that no query sees. The output has at least 16 bits."""
        size, reach = SIZES[self.dtype], self.window_left if self.window_left >= 0 else self.seq_kv
        keys = sum(count * min(keys, queries + reach) for (queries, keys), count in self._sequences().items())
        key = (self.dim_qk if self.mla else self.dim_qk + self.dim_v) * SIZES[self.cache_dtype or self.dtype]
        forward = self.tokens_q * self.heads_q * (self.dim_qk * size + self.dim_v * max(2, size))
        forward += round(keys * self.seen_keys * self.heads_kv * key)
        if self.pattern == "learned_bias":
            forward += self.heads_q * self.seq_q * self.seq_kv * size
        return forward if pass_ == "fwd" else 2 * forward

    def _sequences(self) -> Counter[tuple[int, int]]:
        return Counter(zip(self.query_lengths, self.key_lengths, strict=True))

    def _pairs(self, queries: int, keys: int) -> int:
        left = self.window_left if self.window_left >= 0 else keys
        right = self.window_right if self.window_right >= 0 else queries
        return sum(max(0, min(keys, d + right + 1) - max(0, d - left)) for d in range(keys - queries, keys))


Job = tuple[Shape, tuple[str, ...]]  # a row and the passes to run


def read_shapes(path: Path = SHAPES) -> list[Shape]:
    shapes: dict[tuple[str, str], Shape] = {}
    for line, cells in read_sheet(path, REQUIRED, OPTIONAL, TOKEN_COUNTS):
        try:
            shape = _parse(cells)
            if "total" in shape.name and len(shapes) > 1 and shape.batch == sum(row.batch for row in shapes.values()):
                raise ValueError(f"{shape.name} looks like the sum of the rows above; delete it or rename it")
            if shapes.setdefault((shape.suite, shape.name), shape) is not shape:
                raise ValueError(f"the suite {shape.suite} already has a row named {shape.name}")
        except ValueError as error:
            raise SheetError(f"{path}, line {line}: {error}") from None
    if not shapes:
        raise SheetError(f"{path}: there are no rows below the header")
    return list(shapes.values())


def _integer(column: str, text: str, least: int) -> int:
    """Takes 4096, 4096.0, 4.096E+03 and 4,096, but not 16.000, whose meaning depends on the country."""
    plain = text.replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"\d{1,3}[.,]000", plain):
        raise ValueError(f"{column} is {text!r}, which can be read two ways; write it with no separator")
    if re.fullmatch(r"-?\d([.,]\d+)?[eE]\+?0?\d", plain):
        plain = f"{float(plain.replace(',', '.')):.12g}"
    plain = re.sub(r"[.,]00?$", "", plain)
    if re.fullmatch(r"[1-9]\d{0,2}([.,'\u2019\s]\d{3})+", plain):
        plain = re.sub(r"\D", "", plain)
    if not re.fullmatch(r"[+-]?\d+", plain) or int(plain) < least:
        raise ValueError(f"{column} is {text!r}; it must be a whole number, at least {least}")
    return int(plain)


def _choice(column: str, text: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise ValueError(f"{column} is {text!r}; it must be one of {', '.join(choices)}")
    return text.lower()


def _parse(cells: dict[str, str]) -> Shape:
    def number(column: str, least: int = 1, default: int | None = None) -> int:
        return default if default is not None and not cells[column] else _integer(column, cells[column], least)

    def numbers(column: str) -> tuple[int, ...]:
        return tuple(_integer(column, word, 1) for word in re.findall(r"[^\s,;]+", cells[column]))

    if not cells["name"]:
        raise ValueError("name is empty; every row needs one")
    batch, heads_q, seq_q, dim_qk = number("batch"), number("heads_q"), number("seq_q"), number("dim_qk")
    passes = {_choice("passes", word, PASSES) for word in re.findall(r"[^\s,;]+", cells["passes"])} or {"fwd"}
    pattern, *words = cells["pattern"].split() or [""]
    shape = Shape(
        suite=cells["suite"].lower() or "default",
        name=cells["name"].lower(),
        passes=tuple(name for name in PASSES if name in passes),
        dtype=_choice("dtype", cells["dtype"] or "bf16", DTYPES),
        batch=batch,
        heads_q=heads_q,
        heads_kv=number("heads_kv", default=heads_q),
        seq_q=seq_q,
        seq_kv=number("seq_kv", default=seq_q),
        dim_qk=dim_qk,
        dim_v=number("dim_v", default=dim_qk),
        window_left=number("window_left", -1, -1),
        window_right=number("window_right", -1, -1),
        page_size=number("page_size", 0, 0),
        lengths=numbers("lengths"),
        lengths_kv=numbers("lengths_kv"),
        cache_dtype=cells["cache_dtype"] and _choice("cache_dtype", cells["cache_dtype"], ("e4m3", "e5m2")),
        pattern=pattern and _choice("pattern", pattern, tuple(PATTERNS)),
        numbers=tuple(_integer("a number of the pattern", word, 1) for word in words),
        interface=_choice("interface", cells["interface"] or "attention", ("attention", "sdpa")),
    )
    _check(shape)
    _check_pattern(shape)
    return shape


def _check(shape: Shape) -> None:
    if shape.heads_q % shape.heads_kv:
        raise ValueError(f"heads_q is {shape.heads_q}; it must be a multiple of heads_kv, {shape.heads_kv}")
    if (shape.lengths_kv or shape.cache_dtype) and not shape.page_size:
        raise ValueError("page_size is 0; a row with lengths_kv or a cache_dtype must be paged")
    if shape.lengths_kv and (len(shape.lengths_kv), max(shape.lengths_kv)) != (shape.batch, shape.seq_kv):
        raise ValueError(
            f"batch is {shape.batch} and seq_kv is {shape.seq_kv}; they must be the count of lengths_kv, "
            f"{len(shape.lengths_kv)}, and the longest, {max(shape.lengths_kv)}"
        )
    if not shape.lengths:
        return
    if shape.page_size and not shape.lengths_kv:
        raise ValueError(f"page_size is {shape.page_size}; a row that is packed and paged needs lengths_kv")
    if len(shape.lengths) != shape.batch:
        raise ValueError(f"batch is {shape.batch}; it must be the count of lengths, {len(shape.lengths)}")
    if max(shape.lengths) != shape.seq_q or max(shape.key_lengths) != shape.seq_kv:
        raise ValueError(
            f"seq_q is {shape.seq_q} and seq_kv is {shape.seq_kv}; each must be the longest, "
            f"{max(shape.lengths)} and {max(shape.key_lengths)}"
        )


def _check_pattern(shape: Shape) -> None:
    if shape.interface == "sdpa" and not shape.fits_sdpa:
        raise ValueError("interface is sdpa, which takes no window, lengths, pages or FP8, and causal only if square")
    if not shape.pattern:
        return
    if len(shape.numbers) != PATTERNS[shape.pattern]:
        raise ValueError(
            f"the pattern {shape.pattern} has {len(shape.numbers)} numbers; it takes {PATTERNS[shape.pattern]}"
        )
    if not shape.fits_sdpa or (shape.causal and shape.pattern not in SCORES):
        raise ValueError(
            f"the pattern {shape.pattern} takes no window, lengths, pages or FP8; only scores can be causal"
        )
    if shape.seq_q != shape.seq_kv and (shape.flexible or shape.pattern == "causal_padding"):
        raise ValueError(f"seq_q is {shape.seq_q} and seq_kv is {shape.seq_kv}; {shape.pattern} needs them equal")
