"""The BlockMask that create_block_mask returns."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.flex_attention import BlockMask

from regard._function.trace import MaskFunction
from regard._mask import sources
from regard._mask.mask import Mask, from_recipe
from regard._torch_internals import version_of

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
        recipe = sources.function(mask_mod, batch, heads, *seq_lengths, device, None)
        self.built: Mask = from_recipe(recipe)
        self.mask_mod = self._built_from = mask_mod
        self.seq_lengths, self.BLOCK_SIZE = seq_lengths, block_size
        self._versions = [] if is_dynamo_compiling() else [(x, version_of(x)) for x in recipe.program.arrays]

    def is_current(self) -> bool:
        """Whether `mask_mod` and its tensors are as at the build. torch.compile cannot see a tensor change.

        Once a caller has had the lists, it may have changed them too.
        """
        if self.mask_mod is not self._built_from or any(name in self.__dict__ for name in _LISTS):
            return False
        return is_dynamo_compiling() or all(version_of(x) == version for x, version in self._versions)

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
        batch, heads, *lengths = self.built.shape
        shares = torch.stack([self.built.picture(b, h, self.BLOCK_SIZE) for b in range(batch) for h in range(heads)])
        shares = shares.unflatten(0, (batch, heads)).to(self.built.device)
        full = shares == 1
        # In torch, a block that reaches past the end is not full.
        full[:, :, lengths[0] // self.BLOCK_SIZE[0] :] = full[..., lengths[1] // self.BLOCK_SIZE[1] :] = False
        plain = BlockMask.from_kv_blocks(*_listed((shares > 0) & ~full), *_listed(full), self.BLOCK_SIZE)
        for name in _LISTS:
            self.__dict__.setdefault(name, getattr(plain, name))
