"""The BlockMask that create_block_mask returns."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from regard._function.trace import MaskFunction
from regard._mask import sources
from regard._mask.kinds import FULL, PARTIAL
from regard._mask.mask import Mask, from_recipe, kinds_of
from regard._mask.size import BY_BATCH, BY_HEAD
from regard.flex._snapshot import Snapshot, fingerprint_of, is_capturing, is_eager, program_of

_LISTS = tuple(
    f"{full}{side}_{part}" for full in ("", "full_") for side in ("kv", "q") for part in ("num_blocks", "indices")
)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    return chosen.sum(-1, dtype=torch.int32), chosen.int().argsort(dim=-1, descending=True, stable=True).int()


class BuiltBlockMask(BlockMask):
    """Attention on Regard reads only `built`. Whatever reads the lists gets them from it, by way of the host."""

    def __init__(
        self,
        mask_mod: MaskFunction,
        batch: int | None,
        heads: int | None,
        seq_lengths: tuple[int, int],
        device: Any,
        block_size: tuple[int, int],
    ) -> None:
        self._fingerprint = fingerprint_of(mask_mod) if is_eager() else None
        recipe = sources.function(mask_mod, batch, heads, *seq_lengths, device, None)
        self.built: Mask = from_recipe(recipe)
        self.mask_mod, self.seq_lengths, self.BLOCK_SIZE = mask_mod, seq_lengths, block_size
        self.reads = (recipe.shape.flags & BY_BATCH != 0, recipe.shape.flags & BY_HEAD != 0)
        self._snapshot = Snapshot(recipe.program)
        self._is_captured = is_capturing(recipe.device)
        # A compiled or captured call will need them, and must not wait for the host.
        is_early = self._snapshot.has_tensors and recipe.device.type != "cpu" and not self._is_captured
        self._kinds = kinds_of(self.built, block_size) if is_early else None

    def has_lists(self) -> bool:
        """Once a caller has had them, it may have changed them."""
        return any(name in self.__dict__ for name in _LISTS)

    def is_current(self) -> bool:
        """Whether `mask_mod` and all that it reads are known to be as at the build."""
        if is_eager() and self._fingerprint and self._fingerprint == fingerprint_of(self.mask_mod):
            return True  # with no trace, which would take longer than the rest of a call
        is_replayed = not is_eager() or (is_capturing(self.built.device) and not self._is_captured)
        if self._snapshot.has_tensors and is_replayed:
            return False  # a replay may find other values
        return self._snapshot.matches(program_of(self.mask_mod, self.built.device))

    def kinds(self) -> Tensor:
        """Of the blocks at the build, which is what torch's lists would hold."""
        return kinds_of(self.built, self.BLOCK_SIZE) if self._kinds is None else self._kinds

    @property
    def shape(self) -> tuple[int, ...]:
        return self.built.shape

    def __getattr__(self, name: str) -> Any:
        if name not in _LISTS:
            raise AttributeError(name)
        self._make_lists()
        return self.__dict__[name]

    @torch.compiler.disable
    def _make_lists(self) -> None:
        kinds = self.kinds().expand(*self.built.shape[:2], -1, -1).contiguous()
        plain = BlockMask.from_kv_blocks(*_listed(kinds == PARTIAL), *_listed(kinds == FULL), self.BLOCK_SIZE)
        for name in _LISTS:
            self.__dict__.setdefault(name, getattr(plain, name))
