"""The values of a case's inputs, with NaN wherever the semantics say that nothing is read."""

import numpy as np
import torch

from tests.harness.case import FLOAT_MASKS, Packed, Paged, tokens_of
from tests.harness.layout import DEVICE_DROPOUT_SHARE, leading_shape
from tests.harness.memory import TORCH_TYPES


def upload(array, device):
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


class Side:
    """Where the queries, or the keys, of each sequence lie among a tensor's flattened [batch, token] axes."""

    def __init__(self, case, side, device):
        self.shape = leading_shape(case, side)
        self.slots = self.shape[0] * self.shape[1]
        self.lengths = np.array(case.lengths(side), dtype=np.int64)
        self.table = self.shuffle_pages(side, case.seed) if isinstance(side, Paged) else None
        if isinstance(side, Packed):
            self.starts = np.array(side.offsets[:-1], dtype=np.int64)
        else:
            self.starts = np.arange(case.sequences) * tokens_of(side)
        unused = np.ones(self.slots + 1, dtype=bool)
        unused[self.index(np.arange(case.sequences), 0, self.lengths.max(initial=0))] = False
        self.has_padding = bool(unused[:-1].any())
        self.padding = upload(unused[:-1].reshape(*self.shape, 1, 1), device)

    @staticmethod
    def shuffle_pages(side, seed):
        order = np.random.default_rng(seed).permutation(side.page_count)
        table = np.full((len(side.lengths), side.max_pages), order[-1])
        table[np.arange(side.max_pages) < np.array(side.pages)[:, None]] = order[: sum(side.pages)]
        return table

    def index(self, sequences, begin, end):
        """The slots of tokens [begin, end) of these sequences; one past the last slot where there is no such token."""
        tokens = np.arange(begin, end)
        if self.table is None:
            slots = self.starts[sequences, None] + tokens
        else:
            slots = self.table[sequences][:, tokens // self.shape[1]] * self.shape[1] + tokens % self.shape[1]
        return np.where(tokens < self.lengths[sequences, None], slots, self.slots)

    def locate(self, slot):
        for sequence, length in enumerate(self.lengths):
            if len(found := np.flatnonzero(self.index(np.array([sequence]), 0, length) == slot)):
                return f"sequence {sequence} (length {length}), token {found[0]}"
        return f"padding at [{slot // self.shape[1]}, {slot % self.shape[1]}]"


def poison(values, padding, value=torch.nan):
    """An element that a broadcast shares is padding only if all of its uses are."""
    shared = [axis for axis in range(4) if values.shape[axis] == 1 and padding.shape[axis] != 1]
    return values.masked_fill(padding.all(shared, keepdim=True) if shared else padding, value)


def shape_logits(case, q, k, v):
    data = case.data
    if data.offset:
        q[..., 0], k[..., 0] = data.offset / case.real_scale, 1.0
    if data.slope:
        q[..., 1], k[..., 1] = data.slope / case.real_scale, torch.arange(k.shape[1], device=k.device)[:, None]
    if data.needle:
        q[..., 2], k[..., 2] = 8.0, 0.0
        k[:, 5, :, 2], v[:, 5] = data.needle / case.real_scale / 8, 8.0


def hidden_in_runs(noise, row, key):
    """Each sequence and head has a range of keys and a last query of its own, and one has a diagonal too. So there are
    hidden, full and partial cells, and rows that see nothing."""
    first, other = (noise[:, -1:, :, at : at + 1 or None].sigmoid() for at in (0, -1))
    rows, keys = noise.shape[1], noise.shape[3]
    hidden = (key < (first - 0.4) * keys) | (key > (other + 0.4) * keys) | (row > (first + other) * rows)
    return hidden | ((first > 0.5) & (key * rows > (row + 40) * keys)) | (noise > 3.9)


def float_mask(case, noise, row, key):
    """Under the lowest value a row without a zero makes it no mask, so only odd seeds have such rows."""
    hidden, lowest = hidden_in_runs(noise, row, key), torch.finfo(TORCH_TYPES[case.bias]).min
    if case.bias_values == "lowest_mask" and case.seed % 2 == 0:
        hidden = hidden & (key != noise.shape[3] // 2)
    values = torch.where(hidden, lowest if case.bias_values == "lowest_mask" else -torch.inf, noise * 0)
    if case.bias_values == "nearly_mask":
        values[torch.unravel_index(noise.argmax(), noise.shape)] = 4.0
    return values


def bias_values(case, noise, rows, keys):
    row = torch.arange(noise.shape[1], device=noise.device).view(1, -1, 1, 1)
    key = torch.arange(noise.shape[3], device=noise.device)
    if case.bias_values in FLOAT_MASKS:
        return float_mask(case, noise, row, key)
    if case.bias_values == "band":
        hidden = (row - key).abs() > 10
    elif case.bias_values == "runs":
        hidden = hidden_in_runs(noise, row, key)
    else:
        hidden = noise < -0.5 if case.bias_values == "holes" or case.bias == "bool" else None
    if case.bias == "bool":
        return torch.where(hidden, 0, torch.where(noise > 1, 0x80, 1)).expand(noise.shape)
    if hidden is not None:
        noise = noise.masked_fill(hidden, -torch.inf)
    elif case.bias_values == "low":
        noise = noise - 2.5e5
    elif case.bias_values == "lowest_row":
        noise = noise.masked_fill(row == 3, torch.finfo(torch.float32).min)
    if keys.has_padding and keys.table is None:
        noise = poison(noise, keys.padding.transpose(1, 3))
    return poison(noise, rows.padding) if rows.has_padding else noise


def fill_integers(case, tensors, keys):
    values = {"dropout_seed_device": DEVICE_DROPOUT_SHARE, "dropout_offset_device": DEVICE_DROPOUT_SHARE}
    for suffix, side in (("q", case.q), ("kv", case.keys)):
        values[f"seqlens_{suffix}"] = case.lengths(side)
        values[f"cu_seqlens_{suffix}"] = side.offsets if isinstance(side, Packed) else None
    values["page_table"] = keys.table
    for name in values.keys() & tensors.keys():
        target = tensors[name]
        target.copy_(upload(np.array(values[name], dtype=np.int64), target.device).view(target.shape))


def fill_inputs(case, tensors, rows, keys):
    device = tensors["q"].device
    generator = torch.Generator(device).manual_seed(case.seed)

    def normal(name, mean=0.0, spread=1.0):
        return torch.empty(tensors[name].shape, device=device).normal_(mean, spread, generator=generator)

    means = dict.fromkeys("kv", case.data.mean + case.data.kv_mean) | {"q": case.data.mean}
    values = {name: normal(name, means[name], getattr(case.data, name)) for name in "qkv"}
    shape_logits(case, **values)
    values |= {name: normal(name) for name in ("d_o", "d_lse") if name in tensors}
    for name, value in values.items():
        side = keys if name in ("k", "v") else rows
        tensors[name].copy_(poison(value, side.padding) if side.has_padding else value)
    if case.bias:
        tensors["bias"].copy_(bias_values(case, normal("bias"), rows, keys))
    if case.sinks:
        tensors["sinks"].copy_(normal("sinks", 1.0, 2.0))
    if case.alibi:
        tensors["alibi_slopes"].uniform_(-5.5, -0.7, generator=generator).exp_()
    for name in ("q_descale", "k_descale", "v_descale"):
        if name in tensors:
            tensors[name].uniform_(0.5, 1.5, generator=generator)
    if case.out_scale is not None:
        tensors["out_scale"].fill_(case.out_scale)
    fill_integers(case, tensors, keys)
