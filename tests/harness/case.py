"""A test problem as plain data. Its repr is the expression that makes it, so any failure can be run again."""

import dataclasses
import itertools
from dataclasses import dataclass, field

FP8 = ("e4m3", "e5m2")
FORWARD_OUTPUTS = ("o", "lse", "out_amax")
GRADIENTS = ("dq", "dk", "dv", "d_bias", "d_sinks")
# Zeros, with runs of -inf or of the dtype's lowest value. The last has one other value too.
FLOAT_MASKS = ("mask", "lowest_mask", "nearly_mask")

record = dataclass(frozen=True, repr=False)


class Record:
    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __repr__(self):
        values = ((item, getattr(self, item.name)) for item in dataclasses.fields(self))
        shown = (f"{item.name}={value!r}" for item, value in values if value not in (item.default, {}))
        return f"{type(self).__name__}({', '.join(shown)})"


@record
class Padded(Record):
    """A dense batch with used lengths."""

    tokens: int
    lengths: tuple


@record
class Packed(Record):
    lengths: tuple
    gaps: tuple | None = None  # unused tokens after each sequence; the call then has used lengths too
    first: int = 0  # unused tokens before the first sequence
    spare: int = 0  # and after the last

    @property
    def offsets(self):
        slots = map(sum, zip(self.lengths, self.gaps, strict=True)) if self.gaps else self.lengths
        return list(itertools.accumulate(slots, initial=self.first))

    @property
    def tokens(self):
        return self.offsets[-1] + self.spare


@record
class Paged(Record):
    """Keys in shuffled pages. Table entries past a sequence's length name a page of NaN."""

    lengths: tuple
    page_size: int = 16
    spare: int = 1  # unused pages, at least one, and unused columns of the table
    table_gap: int = 0  # elements between the rows of the table

    @property
    def pages(self):
        return [-(-length // self.page_size) for length in self.lengths]

    @property
    def page_count(self):
        return sum(self.pages) + self.spare

    @property
    def max_pages(self):
        return max(self.pages, default=0) + self.spare

    @property
    def tokens(self):
        return self.max_pages * self.page_size


@record
class View(Record):
    """How a [batch, token, head, dim] tensor lies in memory. Its axes are named b, s, h and d."""

    order: str = "bshd"  # outermost first
    step: int = 1  # the innermost stride
    gap: int = 0  # unused elements after each innermost row
    token_gap: int = 0  # and between tokens
    offset: int = 0  # elements between an aligned address and the first element
    broadcast: str = ""  # axes of stride 0
    junk: bool = False  # axes of size 1 get an absurd stride
    far: str = ""  # an axis whose last index lies `reach` elements or more from its first
    reach: int = 2**31


@record
class Data(Record):
    """The inputs are normal with these spreads and this mean. The last three take over a dim of q and k."""

    q: float = 1.0
    k: float = 1.0
    v: float = 1.0
    mean: float = 0.0
    kv_mean: float = 0.0  # k and v have this too
    offset: float = 0.0  # added to every logit
    slope: float = 0.0  # logits rise by this much a key
    needle: float = 0.0  # added to the logit of one early key, whose value stands out


@record
class Masked(Record):
    """A built mask. Its source is drawn from the case's seed."""

    kind: str = "function"  # or "dense", "intervals", "blocks"
    axes: str = ""  # those of "bh" along which it differs
    pattern: str = "documents"  # of a function or a dense mask: a name in masks.PATTERNS
    count: int = 2  # intervals or blocks in a list
    block: tuple = (64, 64)
    bitmaps: int = 0  # a few make the other partial cells spill; a GPU, which cannot, then gets no more than it needs
    may_fail: bool = False  # a GPU gets those few too
    spare: int = 0  # tokens past the longest sequence, on a side that is packed or paged


@record
class Case(Record):
    q: int | Padded | Packed = 128  # a number is the length of a dense batch
    kv: int | Padded | Packed | Paged | None = None  # None: as q
    batch: int = 1  # where neither side lists its lengths
    heads: int = 2
    heads_kv: int | None = None
    dim: int = 64
    dim_v: int | None = None
    dtype: str = "bf16"
    kv_dtype: str | None = None
    out_dtype: str | None = None

    causal: bool = False
    left: int | None = None
    right: int | None = None
    top_left: bool = False
    mask: Masked | None = None
    scale: float | None = None
    softcap: float = 0.0
    bias: str | None = None  # its dtype
    bias_axes: str = "bhsd"  # those that do not broadcast; s is the query and d the key
    bias_values: str = "normal"  # or "holes", "band", "runs", "low", "lowest_row", or one of FLOAT_MASKS
    alibi: str | None = None  # its axes: "h" or "bh"
    sinks: bool = False
    dropout: float = 0.0
    dropout_on_device: bool = False
    descale: str | None = None  # the axes of each FP8 tensor's descale: "" or "bh"
    out_scale: float | None = None
    out_amax: bool = False

    d_bias: bool = False
    d_sinks: bool = False
    d_lse: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    tf32: bool = False
    sm_margin: int = 0
    hints: tuple = (0, 0)  # max_seqlen_q and max_seqlen_kv
    lse: bool = True  # False leaves it out, and so the backward too
    empty_lse_positive: bool = False  # the backward gets +inf for the lse of empty rows
    merged: bool = False  # backward alone, with o and lse that also cover keys held elsewhere
    backward: bool = True

    views: dict = field(default_factory=dict)  # a View by tensor name; "all" stands for q, k, v, o and their gradients
    fused: str | None = None  # "kv" or "qkv": these share a buffer, and so do their gradients
    fused_axis: str = "h"  # along which they lie side by side; with "d", each row has K and then V, as in vLLM
    latent: bool = False  # v is the first columns of k
    data: Data = field(default=Data())
    only_finite: tuple = ()  # outputs of which no more is promised
    plan_batch: int = 0  # the plans are made for a dense batch of this size, and so may take the paths for large calls
    threads: int = 2
    seed: int = 0

    @property
    def as_planned(self):
        return self.but(batch=self.plan_batch) if self.plan_batch else self

    @property
    def keys(self):
        return self.q if self.kv is None else self.kv

    @property
    def sequences(self):
        return next((len(side.lengths) for side in (self.q, self.keys) if not isinstance(side, int)), self.batch)

    @property
    def kv_heads(self):
        return self.heads_kv or self.heads

    @property
    def v_dim(self):
        return self.dim_v or self.dim

    @property
    def kv_type(self):
        return self.kv_dtype or self.dtype

    @property
    def o_type(self):
        return self.out_dtype or ("bf16" if self.dtype in FP8 else self.dtype)

    @property
    def real_scale(self):
        return self.dim**-0.5 if self.scale is None else self.scale

    @property
    def passes(self):
        if self.merged:
            return ("backward",)
        has_backward = self.backward and self.lse and self.kv_type not in FP8 and not isinstance(self.keys, Paged)
        return ("forward", "backward") if has_backward else ("forward",)

    @property
    def dropout_state(self):
        """The seed and offset, with both halves of each in use."""
        return tuple((self.seed + 1) * odd % 2**64 for odd in (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03))

    def lengths(self, side):
        return (side,) * self.sequences if isinstance(side, int) else side.lengths

    @property
    def work(self):
        """Roughly the multiply-adds of a forward in tiles of 64, without regard to what is hidden."""
        pairs = zip(self.lengths(self.q), self.lengths(self.keys), strict=True)
        tiles = sum(max(-(-rows // 64), 1) * max(-(-keys // 64), 1) for rows, keys in pairs)
        return tiles * 64 * 64 * self.heads * (max(self.dim, 32) + max(self.v_dim, 32))


def tokens_of(side):
    """The declared size of a side's token axis."""
    return side if isinstance(side, int) else side.tokens
