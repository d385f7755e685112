"""Context parallelism: attention over a sequence whose tokens are spread over the ranks of a process group.

In step s, a rank works on the keys of the rank s places before it, while those of the next step are on their way.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from regard._arguments import window_bounds
from regard._binding.call import make_call, tf32_by_default, with_readable_arrays
from regard._binding.layout import empty_outputs
from regard._ops.attention import attention as _local_attention
from regard._ops.autograd import attention_backward
from regard._ops.explain import explain
from regard._ops.merge import merge
from regard.distributed._schedule import Block, Parcel, Schedule, chunks_of

__all__ = ["attention", "shard", "unshard"]

Group = dist.ProcessGroup | None

_SMS_FOR_EACH_FREE_ONE = 16  # by default


def _place(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if not dist.is_initialized():
        raise ValueError(
            "there is no process group: launch with torchrun, and call torch.distributed.init_process_group"
        )
    if dist.get_rank(group) < 0:
        raise ValueError(f"this process, rank {dist.get_rank()}, is not in the group")
    return dist.get_rank(group), dist.get_world_size(group)


def _chunk_length(name: str, tokens: int, chunks: int) -> int:
    if tokens % chunks:
        raise ValueError(f"{name} has {tokens} tokens, but they must make {chunks} equal chunks, two for each rank")
    return tokens // chunks


def shard(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """This rank's part of a whole sequence along `dim`: of 2N equal chunks, rank r of N gets r and 2N - 1 - r."""
    rank, ranks = _place(group)
    length = _chunk_length("x", x.shape[dim], 2 * ranks)
    return torch.cat([x.narrow(dim, index * length, length) for index in chunks_of(rank, ranks)], dim)


def unshard(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """The whole sequence, on every rank, from each rank's part. The result is detached from autograd."""
    _, ranks = _place(group)
    _agree(f"x of {tuple(x.shape)} {x.dtype} along {dim}", x.device, group)
    length = _chunk_length("x", x.shape[dim], 2)
    parts = [x.new_empty(x.shape) for _ in range(ranks)]
    dist.all_gather(parts, x.detach().contiguous(), group)
    early, late = ([part.narrow(dim, start, length) for part in parts] for start in (0, length))
    return torch.cat(early + late[::-1], dim)


def _agree(description: str, device: torch.device, group: Group) -> None:
    """Ranks that differ would wait for each other for ever, or read each other's bytes wrongly."""
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return
    digest = zlib.crc32(description.encode())
    extremes = torch.tensor([digest, -digest], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.sum() != 0:
        calls = [""] * ranks
        dist.all_gather_object(calls, description, group)
        other = next(rank for rank, call in enumerate(calls) if call != calls[0])
        raise ValueError(
            f"all ranks must make the same call, but rank 0 has {calls[0]}; rank {other} has {calls[other]}"
        )


class _Transfer:
    """Tensors on their way to one rank and from another."""

    def __init__(self, group: Group, outgoing: Sequence[Tensor], to: int, incoming: list[Tensor], source: int) -> None:
        self._outgoing, self._incoming = [x.contiguous() for x in outgoing], incoming
        operations = [dist.P2POp(dist.isend, x, group=group, group_peer=to) for x in self._outgoing]
        operations += [dist.P2POp(dist.irecv, x, group=group, group_peer=source) for x in incoming]
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    @property
    def moves_data(self) -> bool:
        return bool(self._requests)

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._incoming


def _cut(parcels: Sequence[Parcel], *tensors: Tensor) -> list[Tensor]:
    return [x[:, parcel.tokens] for parcel in parcels for x in tensors]


def _buffers(like: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in like]


def _accumulator(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


@dataclass(frozen=True)
class _Job:
    group: Group
    rank: int
    schedule: Schedule
    options: dict[str, Any]
    sm_margin: int

    def peers(self, step: int) -> tuple[int, int]:
        """The owner of the keys that this rank reads in a step, and the reader of this rank's."""
        return (self.rank - step) % self.schedule.ranks, (self.rank + step) % self.schedule.ranks

    def parcels(self, step: int) -> tuple[list[Parcel], list[Parcel]]:
        """Those that this rank reads in a step, and those of its own that are read."""
        owner, reader = self.peers(step)
        return self.schedule.parcels(self.rank, owner), self.schedule.parcels(reader, self.rank)

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Parcel], list[Tensor], bool]]:
        """Each step's parcels, k and v of each in turn, and whether the next step's keys are travelling meanwhile."""
        parcels = self.parcels(0)[0]
        tensors = _cut(parcels, k, v)
        for step in range(1, self.schedule.ranks):
            (owner, reader), (theirs, ours) = self.peers(step), self.parcels(step)
            transfer = _Transfer(self.group, _cut(ours, k, v), reader, _buffers(_cut(theirs, k, v)), owner)
            yield parcels, tensors, transfer.moves_data
            parcels, tensors = theirs, transfer.wait()
        yield parcels, tensors, False

    def block_options(self, block: Block, sinks: Tensor | None, in_flight: bool) -> dict[str, Any]:
        own = {"window": block.window, "align": "top_left", "sinks": sinks if block.diagonal else None}
        return self.options | own | {"sm_margin": self.sm_margin if in_flight else 0}


def _default_margin(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return int(torch.cuda.get_device_properties(device).multi_processor_count) // _SMS_FOR_EACH_FREE_ONE


def _blocks(parcels: Sequence[Parcel], *pairs: Sequence[Tensor]) -> Iterator[tuple[Block, list[Tensor]]]:
    """Each block, with its keys' part of the two tensors that each of `pairs` holds for its parcel."""
    for index, parcel in enumerate(parcels):
        for block in parcel.blocks:
            yield block, [x[:, block.keys] for tensors in pairs for x in tensors[2 * index : 2 * index + 2]]


def _forward(job: _Job, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    o = _accumulator(q[..., :1].expand(-1, -1, -1, v.shape[-1]))
    lse = o.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf)
    for parcels, tensors, in_flight in job.steps(k, v):
        for block, keys in _blocks(parcels, tensors):
            rows = block.queries
            part = _local_attention(q[:, rows], *keys, return_lse=True, **job.block_options(block, sinks, in_flight))
            total = o[:, rows], lse[:, :, rows]
            merge(*total, *part, out=total)
    return o.to(q.dtype), lse


def _add(totals: Sequence[Tensor | None], parts: Sequence[Tensor | None]) -> None:
    for total, part in zip(totals, parts, strict=True):
        if total is not None and part is not None:
            total += part


def _backward(job: _Job, saved: Sequence[Any], d_o: Tensor) -> list[Tensor | None]:
    """A step's dk and dv travel back to their owner during the next step."""
    q, k, v, sinks, o, lse = saved
    dq, dk, dv = (_accumulator(x) for x in (q, k, v))
    d_sinks = None if sinks is None else _accumulator(sinks)
    returning: list[tuple[list[Tensor], _Transfer]] = []
    for step, (parcels, tensors, keys_travel) in enumerate(job.steps(k, v)):
        in_flight = keys_travel or any(transfer.moves_data for _, transfer in returning)
        gradients = [_accumulator(x) for x in tensors] if step else _cut(parcels, dk, dv)
        for block, (keys, values, d_keys, d_values) in _blocks(parcels, tensors, gradients):
            rows, options = block.queries, job.block_options(block, sinks, in_flight)
            inputs = q[:, rows], keys, values, o[:, rows], lse[:, :, rows], d_o[:, rows]
            parts = attention_backward(*inputs, want_d_sinks=options["sinks"] is not None, **options)
            _add((dq[:, rows], d_keys, d_values, None, d_sinks), parts)
        if returning:
            totals, transfer = returning.pop()
            _add(totals, transfer.wait())
        if step:
            (owner, reader), totals = job.peers(step), _cut(job.parcels(step)[1], dk, dv)
            returning.append((totals, _Transfer(job.group, gradients, owner, _buffers(totals), reader)))
    for totals, transfer in returning:
        _add(totals, transfer.wait())
    return [dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None if d_sinks is None else d_sinks.to(sinks.dtype)]


class _ContextParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        o, lse = _forward(job, q, k, v, sinks)
        ctx.job = job
        ctx.save_for_backward(q, k, v, sinks, o, lse)
        return o

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_o: Tensor) -> Any:
        return None, *_backward(ctx.job, ctx.saved_tensors, d_o)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    sm_margin: int | None = None,
    engine: str | None = None,
    group: Group = None,
) -> Tensor:
    """Self-attention over the whole sequence, of which q, k, v and the result are this rank's `shard`.

    They are [batch, tokens, heads, dim], and the options are those of `regard.attention`. Every rank of `group` must
    make the same call, and run its backward. The gradient of `sinks` covers this rank's queries only, like that of
    any parameter that every rank holds.

    `sm_margin` applies only while a transfer is in flight. None is a sixteenth of the GPU's SMs.
    """
    rank, ranks = _place(group)
    options = {"scale": scale, "softcap": softcap, "deterministic": deterministic, "engine": engine}
    options["allow_tf32"] = bool(tf32_by_default(q))  # the backward must have the forward's
    call = with_readable_arrays(make_call(q, k, v, window, causal=causal, sinks=sinks, sm_margin=sm_margin, **options))
    tensors = [(tuple(x.shape), x.dtype) for x in (q, k, v, sinks) if x is not None]
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks))
    settings = f"{causal=}, {window=}, {scale=}, {softcap=}, {sm_margin=}"
    _agree(f"tensors {tensors}, {settings}, gradients={tracked}", q.device, group)
    empty_outputs(call)  # refuses bad input before anything is sent
    if sm_margin is None:
        sm_margin = _default_margin(q.device)
    elif sm_margin:
        explain(q, k, v, sm_margin=sm_margin)  # and a margin that leaves no SM, which only routing can know
    if k.shape[1] != q.shape[1]:
        raise ValueError(
            f"k has {k.shape[1]} tokens, but it must have q's {q.shape[1]}: both are shards of one sequence"
        )
    if not q.is_floating_point() or q.element_size() == 1:
        raise NotImplementedError(f"q is {q.dtype}, but context parallelism needs 16 bits or more")
    left, right = window_bounds(window)
    schedule = Schedule(ranks, _chunk_length("q", q.shape[1], 2), left, 0 if causal else right)
    o: Tensor = _ContextParallel.apply(_Job(group, rank, schedule, options, sm_margin), q, k, v, sinks)
    return o
