"""Checks each kind of source, and turns it into the arguments of a build."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._function.graph import BATCH, HEAD, Graph, Program, Value
from regard._function.trace import MaskFunction, on_device, trace
from regard._mask.size import BLOCKS, BY_BATCH, BY_HEAD, DENSE, FUNCTION, INTERVALS, Shape, divide_up

_MOST_SIZE = 2**29
_INTEGERS = (torch.int32, torch.int64)


class Recipe(NamedTuple):
    shape: Shape
    device: torch.device
    program: Program
    block: tuple[int, int] = (1, 1)


def _size(name: str, size: Any, least: int = 0) -> Any:
    if isinstance(size, bool) or not isinstance(size, (int, torch.SymInt, Integral)):
        raise ValueError(f"{name} is {size!r}, but it must be an int")
    number: Any = size if isinstance(size, (int, torch.SymInt)) else int(size)
    if number < least or number > _MOST_SIZE:
        raise ValueError(f"{name} is {size}, but it must be from {least} to 2^29")
    return number


def with_bitmaps(source: Callable[..., Recipe], bitmaps: int | None, *args: Any) -> Recipe:
    recipe = source(*args)
    shape = Shape(*recipe.shape[:6], 0 if bitmaps is None else _size("bitmaps", bitmaps, 1))
    return Recipe(shape, recipe.device, recipe.program, recipe.block)


def _check_tensor(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], ranks: tuple[int, ...], axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is a {type(tensor)}, but it must be a torch.Tensor")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}, but it must be {' or '.join(map(str, dtypes))}")
    if tensor.ndim not in ranks:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but it must be {axes}")


def function(
    fn: MaskFunction, batch: int | None, heads: int | None, seq_q: int, seq_kv: int, device: Any, q_offset: Any
) -> Recipe:
    if not callable(fn):
        raise ValueError(f"fn is a {type(fn)}, but it must be a function of (b, h, q, k)")
    batch = None if batch is None else _size("batch", batch)
    heads = None if heads is None else _size("heads", heads, 1)
    lengths = (_size("seq_q", seq_q), _size("seq_kv", seq_kv))
    if isinstance(q_offset, Tensor):
        _check_tensor("q_offset", q_offset, _INTEGERS, (0, 1), "[batch], or have no axes")
        if q_offset.ndim and (batch is None or len(q_offset) != batch):
            raise ValueError(f"q_offset has shape {tuple(q_offset.shape)}, but it must be [batch], with batch {batch}")
    elif q_offset is not None:
        q_offset = _size("q_offset", q_offset, -_MOST_SIZE)
    return traced(*trace(fn, q_offset, device), batch, heads, *lengths, device)


def traced(
    graph: Graph, result: Value, batch: int | None, heads: int | None, seq_q: int, seq_kv: int, device: Any
) -> Recipe:
    flags = 0
    for name, size, index, flag in (("batch", batch, BATCH, BY_BATCH), ("heads", heads, HEAD, BY_HEAD)):
        if graph.reads(result, index):
            if size is None:
                raise ValueError(f"{name} is None, but the mask function reads that index, so it must be the call's")
            flags |= flag
    program = graph.program(result)
    devices = [array.device for array in program.arrays if array.ndim]
    device = devices[0] if device is None and devices else torch.empty(0, device=device).device
    arrays = [on_device(device, array, "mask", "the mask") for array in program.arrays]
    sizes = (1 if batch is None else batch, 1 if heads is None else heads, seq_q, seq_kv)
    return Recipe(Shape(FUNCTION, flags, *sizes), device, Program(arrays, *program[1:]))


def _tables(kind: int, arrays: list[Tensor], seq_q: int, seq_kv: int, block: tuple[int, int] = (1, 1)) -> Recipe:
    """An axis that every array repeats is built once."""
    batch, heads = _size("batch", arrays[0].shape[0]), _size("heads", arrays[0].shape[1], 1)
    flags = 0
    for axis, flag in ((0, BY_BATCH), (1, BY_HEAD)):
        size = arrays[0].shape[axis]
        if size == 1 or (size > 1 and all(array.stride(axis) == 0 for array in arrays)):
            arrays = [array.narrow(axis, 0, 1) for array in arrays]
        else:
            flags |= flag
    shape = Shape(kind, flags, batch, heads, _size("seq_q", seq_q), _size("seq_kv", seq_kv))
    return Recipe(shape, arrays[0].device, Program(arrays, [], [], []), block)


def dense(seen: Tensor) -> Recipe:
    _check_tensor("seen", seen, (torch.bool,), (4,), "[batch or 1, heads or 1, queries, keys]")
    return _tables(DENSE, [seen], seen.shape[2], seen.shape[3])


def intervals(begin: Tensor, end: Tensor, seq_kv: int) -> Recipe:
    for name, tensor in (("begin", begin), ("end", end)):
        _check_tensor(name, tensor, _INTEGERS, (4,), "[batch or 1, heads or 1, queries, intervals]")
    if end.shape != begin.shape:
        raise ValueError(f"end has shape {tuple(end.shape)}, but it must be begin's, {tuple(begin.shape)}")
    if end.device != begin.device:
        raise ValueError(f"end has device {end.device}, but it must be on begin's, {begin.device}")
    return _tables(INTERVALS, [begin, end], begin.shape[2], seq_kv)


def blocks(chosen: Tensor, block_size: tuple[int, int], seq_q: int, seq_kv: int) -> Recipe:
    _check_tensor("chosen", chosen, _INTEGERS, (4,), "[batch or 1, heads or 1, query blocks, key blocks]")
    if not isinstance(block_size, (tuple, list)) or len(block_size) != 2:
        raise ValueError(f"block_size is {block_size!r}, but it must be a pair (rows, keys)")
    rows, keys = _size("block_size[0]", block_size[0], 1), _size("block_size[1]", block_size[1], 1)
    if chosen.shape[2] != divide_up(_size("seq_q", seq_q), rows):
        raise ValueError(
            f"chosen has shape {tuple(chosen.shape)}, but {seq_q} queries in blocks of {rows} "
            f"need {divide_up(seq_q, rows)} lists on axis 2"
        )
    return _tables(BLOCKS, [chosen], seq_q, seq_kv, (rows, keys))
