"""The cache of flash_attn_with_kvcache. Nothing here copies the cache or waits for a GPU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._binding.call import make_call
from regard._binding.layout import empty_outputs
from regard._ops.append import append
from regard._ops.attention import attention
from regard._ops.engine_checks import require_engines
from regard.flash_attn._arguments import dense_dims


def _check_tensor(name: str, x: Any, shape: tuple[int | str, ...], like: Tensor, dtype: torch.dtype | None) -> None:
    """A name in `shape` stands for any size."""
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} is a {type(x)}, but it must be a torch.Tensor")
    if x.ndim != len(shape) or any(not isinstance(n, str) and n != m for n, m in zip(shape, x.shape, strict=True)):
        raise ValueError(f"{name} has the shape {tuple(x.shape)}, but it must be [{', '.join(map(str, shape))}]")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}, but it must be on {like.device}")
    if dtype not in (None, x.dtype):
        raise ValueError(f"{name} is {x.dtype}, but it must be {dtype}")


def _host_reads(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def _check_range(name: str, values: int | Tensor | None, most: int, rule: str) -> None:
    """A GPU's values are not read: an append skips a place outside the cache, and attention reports it."""
    if isinstance(values, Tensor) and not _host_reads(values):
        return
    for value in values.tolist() if isinstance(values, Tensor) else [values or 0]:
        if not 0 <= value <= most:
            raise ValueError(f"{name} holds {value}, but it must be from 0 to {most}: {rule}")


def _outside(values: Tensor, most: int) -> Tensor:
    return values.clamp(0, most) != values


def _positions(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    rows: Tensor | None  # each sequence's row of the cache
    leftpad: Tensor | None  # each sequence's first slot
    table: Tensor | None  # each sequence's pages

    def checked_lengths(self, q: Tensor, k: Tensor | None, v: Tensor | None, lengths: Any) -> Tensor | None:
        """Checks all that `view` and an append rely on, and returns cache_seqlens as a tensor."""
        _check_tensor("q", q, ("batch", "tokens", "heads", "dim"), q, None)
        _check_tensor("k_cache", self.k, ("rows", "slots", "heads", "dim"), q, None)
        _check_tensor("v_cache", self.v, (*self.k.shape[:3], "dim"), q, None)
        batch = len(q)
        for name, x in (("cache_batch_idx", self.rows), ("cache_leftpad", self.leftpad)):
            if x is not None:
                _check_tensor(name, x, (batch,), q, torch.int32)
                if self.table is not None:
                    raise ValueError(f"{name} is given, but it cannot be used with block_table")
        if self.table is not None:
            _check_tensor("block_table", self.table, (batch, "pages"), q, torch.int32)
        elif self.rows is None and len(self.k) < batch:
            raise ValueError(f"k_cache has {len(self.k)} rows, but without cache_batch_idx it needs q's {batch}")
        capacity = self._capacity()
        _check_range("cache_batch_idx", self.rows, max(len(self.k) - 1, 0), "it names a row of the cache")
        _check_range("cache_leftpad", self.leftpad, capacity, "it names a slot of the cache")

        if k is not None or v is not None:
            _check_tensor("k", k, (batch, "tokens", *self.k.shape[2:]), q, self.k.dtype)
            _check_tensor("v", v, (batch, "tokens" if k is None else k.shape[1], *self.v.shape[2:]), q, self.v.dtype)
            if lengths is None:
                raise ValueError("cache_seqlens is None, but it must say where k and v go")
        elif lengths is None:
            if self.rows is None and self.leftpad is None and self.table is None:
                return None
            lengths = capacity
        if not isinstance(lengths, int):
            _check_tensor("cache_seqlens", lengths, (batch,), q, torch.int32)
        new = 0 if k is None else k.shape[1]
        if new > capacity:
            raise ValueError(f"k has {new} tokens, but the cache has room for {capacity} in each sequence")
        rule = f"k_cache{'' if self.table is None else ' and block_table'} must have room for it and {new} new tokens"
        _check_range("cache_seqlens", lengths, capacity - new, rule)
        if isinstance(lengths, int):
            return q.new_full((batch,), lengths, dtype=torch.int32)
        return lengths.contiguous()

    def pages(self) -> Tensor | None:
        """A row that is chosen by index is one large page."""
        return self.table if self.rows is None else self.rows.contiguous()[:, None]

    def _capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def _rows(self, batch: int) -> Tensor:
        return (torch.arange(batch, device=self.k.device) if self.rows is None else self.rows.long())[:, None]

    def for_batch(self, batch: int) -> "Cache":
        """A cache may have more rows than the batch. Unless something names them, the first ones are used."""
        if self.rows is not None or self.table is not None or len(self.k) == batch:
            return self
        return self._replace(k=self.k[:batch], v=self.v[:batch])

    def view(self, lengths: Tensor | None) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """k, v and the keywords of regard.attention that read the first `lengths` slots of each sequence."""
        if self.leftpad is None or lengths is None:
            return self.k, self.v, {"seqlens_kv": lengths, "page_table": self.pages()}
        # For a sequence to start anywhere, the cache is seen as one run of tokens: one at each multiple of the step
        # that both rows and slots are multiples of.
        (rows, slots), steps = self.k.shape[:2], [math.gcd(*x.stride()[:2]) or 1 for x in (self.k, self.v)]
        row_tokens, slot_tokens = (stride // steps[0] for stride in self.k.stride()[:2])
        if self.v.stride()[:2] != (row_tokens * steps[1], slot_tokens * steps[1]):
            raise NotImplementedError(
                f"k_cache and v_cache have the strides {self.k.stride()} and {self.v.stride()}, "
                "but with cache_leftpad they must be laid out alike"
            )
        count = (rows - 1) * row_tokens + (slots - 1) * slot_tokens + 1 if rows and slots else 0
        k, v = (
            x.as_strided((count, *x.shape[2:]), (step, *x.stride()[2:]))
            for x, step in zip((self.k, self.v), steps, strict=True)
        )
        # In that run a bad row or slot may name another sequence's token. A length of -1 has attention report it.
        bad = _outside(torch.stack((lengths, self.leftpad)), slots).any(0)
        if self.rows is not None:
            bad |= _outside(self.rows, max(rows - 1, 0))
        used = {"seqlens_kv": (lengths - self.leftpad).clamp(min=0).masked_fill(bad, -1)}
        starts = self._rows(len(lengths)) * row_tokens
        if self.rows is None and slot_tokens == 1 and row_tokens >= slots:  # packed sequences, with gaps
            offsets = torch.nn.functional.pad(starts[:, 0] + self.leftpad, (0, 1), value=count)
            return k, v, used | {"cu_seqlens_kv": offsets.int(), "max_seqlen_kv": slots}
        table = starts + _positions(self.leftpad, slots).clamp(max=slots - 1) * slot_tokens
        return k[:, None], v[:, None], used | {"page_table": table.int()}

    def check_pages(self, lengths: Tensor, new: int) -> None:
        """Attention would refuse a bad one only after the other tokens were written."""
        if self.table is not None and _host_reads(self.table):
            starts = torch.arange(self.table.shape[1], device="cpu") * self.k.shape[1]
            used = starts < lengths[:, None] + new
            _check_range("block_table", self.table[used], len(self.k) - 1, "it names a page that is in use")


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None = None  # each sequence's first new position, if that is not its place in the cache


def _check_rotary(rotary: Rotary, k: Tensor | None) -> None:
    cos, sin = rotary.cos, rotary.sin
    if cos is None and sin is None:
        return
    if k is None:
        raise ValueError("rotary_cos is given, but it applies only when k and v are appended")
    _check_tensor("rotary_cos", cos, ("positions", "rotary dim / 2"), k, None)
    assert cos is not None
    _check_tensor("rotary_sin", sin, tuple(cos.shape), k, None)
    if 2 * cos.shape[1] > k.shape[-1]:
        raise ValueError(f"rotary_cos has {cos.shape[1]} columns, but at most half the head dim, {k.shape[-1]}, turn")
    if rotary.starts is not None:
        _check_tensor("rotary_seqlens", rotary.starts, (len(k),), k, torch.int32)
        _check_range("rotary_seqlens", rotary.starts, len(cos) - k.shape[1], "rotary_cos has no more rows")


def _append(
    q: Tensor, k: Tensor, v: Tensor, cache: Cache, lengths: Tensor, rotary: Rotary, advance: bool
) -> tuple[Tensor, Tensor]:
    """Returns the new lengths, and q as attention takes it. Unless `advance`, all queries turn as the first does."""
    cache.check_pages(lengths, k.shape[1])
    turned: tuple[Tensor | None, ...] = (None,) * 4
    if rotary.cos is not None and rotary.cos.shape[1]:
        starts = lengths if rotary.starts is None else rotary.starts.contiguous()
        if _host_reads(starts):
            last = starts + max(k.shape[1], q.shape[1] if advance else 1, 1) - 1
            _check_range("a new token's position", last, len(rotary.cos) - 1, "rotary_cos has no more rows")
        turned = starts, rotary.cos, rotary.sin, q
    tensors = k, v, cache.k, cache.v, lengths, cache.pages(), *turned
    lengths, rotated = append(*tensors, interleaved=bool(rotary.interleaved), q_at_start=not advance)
    return lengths, q if turned[0] is None else rotated


def append_and_attend(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: Cache, lengths: Any, rotary: Rotary, options: dict[str, Any]
) -> Any:
    """`options` are keywords of regard.attention. They may pack q only if there is nothing to append."""
    dense_q = q
    if (offsets := options.get("cu_seqlens_q")) is not None:
        _check_tensor("q", q, ("tokens", "heads", "dim"), q, None)
        _check_tensor("cu_seqlens_q", offsets, ("batch + 1",), q, torch.int32)
        dense_q = q.new_empty(len(offsets[1:]), 0, *q.shape[1:])  # the cache needs only its batch and device
    lengths = cache.checked_lengths(dense_q, k, v, lengths)
    cache = cache.for_batch(len(dense_q))
    _check_rotary(rotary, k)
    (q,) = dense_dims(q)
    if k is not None and v is not None and lengths is not None:
        # A call that is refused must leave the cache as it was. A compiled one is checked when it is traced.
        if not torch.compiler.is_compiling():
            keys, values, layout = cache.view(lengths)
            empty_outputs(make_call(q, keys, values, **options | layout))
            require_engines(q, keys, values, options | layout, backward=False)
        advance = options["causal"] or options["window"] != (None, None)
        lengths, q = _append(q, k, v, cache, lengths, rotary, advance)
    keys, values, layout = cache.view(lengths)
    return attention(q, keys, values, **options | layout)
