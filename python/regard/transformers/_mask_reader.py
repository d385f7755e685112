"""Reduces the masks of Hugging Face transformers to a band, lengths and packing, once for all of a model's layers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from regard._torch_internals import assert_async, compiles_one_graph
from regard.transformers._mask_stand_in import Mask


def _tighter(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


@dataclasses.dataclass
class Pattern:
    left: int | None = None
    right: int | None = None
    sequence_ids: Tensor | None = None  # [batch, tokens]
    positions: Tensor | None = None  # [batch, tokens], where the band is over these and not over the indices

    def narrow(self, left: int | None, right: int | None) -> None:
        self.left, self.right = _tighter(self.left, left), _tighter(self.right, right)

    def read(self, function: Any) -> bool:
        """Takes in a mask function, if it is built only from those of transformers that a band or packing can say."""
        if function is masking_utils.causal_mask_function:
            self.narrow(None, 0)
        elif parts := _closed_over(function, masking_utils.and_masks):
            return all(self.read(part) for part in parts[0])
        elif (size := _closed_over(function, masking_utils.sliding_window_overlay)) and size[0] >= 1:
            self.narrow(size[0] - 1, None)
        elif (size := _closed_over(function, masking_utils.sliding_window_bidirectional_overlay)) and size[0] >= 0:
            self.narrow(size[0], size[0])
        elif (ids := _closed_over(function, masking_utils.packed_sequence_mask_function)) and self.sequence_ids is None:
            self.sequence_ids = ids[0]
        elif (remapped := _closed_over(function, _position_remapper(), 2)) and self.positions is None:
            inner, self.positions = remapped
            return self.read(inner) and self.sequence_ids is None
        else:
            return function is masking_utils.bidirectional_mask_function
        return True


def _position_remapper() -> Any:
    return getattr(masking_utils, "remap_positions_for_packed_sequence", None)  # transformers 5.17 has none


def _closed_over(function: Any, factory: Any, count: int = 1) -> list[Any]:
    """The `count` arguments that `factory` was given, in the order of their names, if it made `function`."""
    code = getattr(function, "__code__", None)
    if code is None or factory is None or not any(code is constant for constant in factory.__code__.co_consts):
        return []
    return [cell.cell_contents for cell in function.__closure__] if len(code.co_freevars) == count else []


def _steps(x: Tensor) -> Tensor:
    """Each token's value less the one before; 1 for the first. A shorter result would make an export need 3 tokens."""
    return x.long().diff(prepend=x[:, :1].long() - 1)


def _pack(mask: Mask, sequence_ids: Tensor) -> None:
    starts = _steps(sequence_ids) != 0
    mask.cu_seqlens = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    mask.longest = None if is_tracing(starts) else int(mask.cu_seqlens.diff().max())


def _holds(condition: Tensor, rule: str) -> bool:
    """An exported graph cannot ask, so it goes on as if the answer were yes, and checks that when it runs."""
    if not torch.compiler.is_exporting():
        return bool(condition.all())
    assert_async(condition.all(), f"Regard's exported graph needs {rule}")
    return True


def _add_padding(mask: Mask, keep: Tensor, shift: int | Tensor) -> None:
    """`keep` is [batch, keys]. Lengths and packing skip the padding's work, so a bias is the last resort."""
    _, _, queries, keys = mask.shape
    if is_tracing(keep):  # the graph must serve any other padding too
        mask.keep = keep[:, None, None].contiguous()
        return
    shift = int(shift)
    reached = keep[:, : shift + queries] if mask.window[1] == 0 else keep
    steps = reached.to(torch.int8).diff()
    whole, on_right, on_left = torch.stack([reached.all(), (steps <= 0).all(), (steps >= 0).all()]).tolist()
    if whole:
        return
    if on_right and (shift == 0 or mask.window == (None, None)):
        mask.align, mask.seqlens_kv = "top_left", reached.sum(1, dtype=torch.int32)
        return
    mask.keep = keep[:, None, None].contiguous()
    if on_left and mask.window[1] == 0 and queries == keys:
        _pack(mask, keep)  # causal rows in left padding see no key, so they may as well see each other


def _is_compact(pattern: Pattern, mask: Mask, shift: int | Tensor, kv_offset: int, padded: bool) -> bool:
    _, _, queries, keys = mask.shape
    ids, positions = pattern.sequence_ids, pattern.positions
    # A band is the same over positions as over indices if they rise by one within each sequence.
    if positions is not None and (
        ids is None
        or ids.shape != positions.shape
        or not _holds((_steps(positions) == 1) | (_steps(ids) != 0), "positions that rise by one within a sequence")
    ):
        return False
    if ids is not None:
        whole = not padded and kv_offset == 0 and bool(shift == 0) and ids.shape == (mask.shape[0], queries)
        return whole and queries == keys and _holds(_steps(ids) >= 0, "sequence ids that never fall")
    if pattern.right == 0:
        return isinstance(shift, Tensor) or 0 <= shift + queries <= keys
    return mask.window == (None, None) or bool(shift + queries == keys)


def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    boolean: bool = False,
    may_be_cross: bool = False,
    has_samples: bool = False,
    positions: Tensor | None = None,
    **_: Any,
) -> Mask:
    """Takes the arguments of a mask interface. Key j is at position kv_offset + j, and query i at q_offset + i."""
    pattern = Pattern()
    known = pattern.read(mask_function)
    shape = torch.Size((batch_size, 1, q_length, kv_length))
    mask = Mask(shape, torch.bool if boolean else dtype, dtype, torch.device(device), (pattern.left, pattern.right))
    shift = mask.shift = q_offset - kv_offset
    mask.may_be_cross, mask.positions = may_be_cross, positions
    mask.has_samples = has_samples or pattern.sequence_ids is not None
    if attention_mask is not None:
        padded: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask.padding = padded[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
    if not known or not _is_compact(pattern, mask, shift, kv_offset, attention_mask is not None):
        mask.window, mask.is_band = (None, None), False
        mask.keep = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        return mask
    if pattern.right == 0 and (isinstance(shift, Tensor) or shift + q_length != kv_length):
        # A static cache comes at its full capacity, and the diagonal must end at its last used key.
        mask.seqlens_kv = (torch.full((batch_size,), q_length, device=device) + shift).int()
    if pattern.sequence_ids is not None:
        _pack(mask, pattern.sequence_ids)
    elif mask.padding is not None:
        _add_padding(mask, mask.padding, shift)
    return mask


_describe_outside_the_graph = torch.compiler.disable(
    describe,
    reason="Regard reads this mask outside the graph: compile without fullgraph=True, or export without strict=True",
)


@torch.compiler.assume_constant_result
def _must_be_one_graph() -> bool:
    return compiles_one_graph()


def describe_in_any_mode(**arguments: Any) -> Mask:
    """torch.compile cannot see into the closure of a mask function, nor read the padding to skip its work."""
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    plain = function is masking_utils.causal_mask_function or function is masking_utils.bidirectional_mask_function
    if torch.compiler.is_dynamo_compiling() and plain and (arguments["attention_mask"] is None or _must_be_one_graph()):
        return describe(**arguments)
    mask: Mask = _describe_outside_the_graph(**arguments)
    return mask
