"""What a model of Hugging Face transformers holds in place of its mask."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard._mask.mask import Mask as BuiltMask
from regard._mask.mask import moved
from regard._torch_internals import tree_map_only


@dataclasses.dataclass(eq=False)
class Mask:
    """Stands in for a [batch, 1, queries, keys] tensor.

    If a model computes with it, it becomes the one of the model's default attention: sdpa's bool, or eager's float.
    """

    shape: torch.Size
    dtype: torch.dtype
    float_dtype: torch.dtype
    device: torch.device
    window: tuple[int | None, int | None] = (None, None)
    align: str = "bottom_right"
    seqlens_kv: Tensor | None = None
    keep: Tensor | None = None  # bool: [batch, 1, 1, keys] for padding, or else what `evaluate` gave
    evaluate: Callable[[], Tensor] | None = None  # for a pattern that is no band: gives it as a bool of the full shape
    built: BuiltMask | None = None  # says to the kernels what those two say
    # Cuts the flattened batch into sequences. With their numbers of keys, it says all that `keep` says.
    cu_seqlens: Tensor | None = None
    packed_keys: Tensor | None = None
    longest: int | None = None
    edited: Tensor | None = None  # replaces all of the above once the model has written to the mask

    # For finding samples by their positions.
    has_samples: bool = False  # transformers has looked for them, so the fields above tell of any
    positions: Tensor | None = None  # or else those that it was given, if any
    padding: Tensor | None = None  # bool [batch, keys]: true for tokens
    shift: int | Tensor = 0  # the first query's key
    may_be_cross: bool = False
    samples: tuple[Any, Any, list[dict[str, Any]]] | None = None  # the last answer, after its question

    ndim = 4

    def is_band(self) -> bool:
        return self.evaluate is None

    def bias(self) -> Tensor | None:
        """What it hides besides the band, lengths and packing, as a bool that is true for the rest."""
        if self.keep is not None or self.evaluate is None:
            return self.keep
        keep = self.evaluate().to(self.device)
        if not is_dynamo_compiling():  # where a checkpointed layer may change nothing
            self.keep = keep
        return keep

    def takes_positions(self, positions: Any) -> bool:
        """Whether these give each query one number, and so may tell of samples that are not yet known."""
        batch, _, queries, _ = self.shape
        if self.has_samples or not isinstance(positions, Tensor) or positions.ndim != 2:
            return False
        return bool(queries != 1 and positions.shape[1] == queries and positions.shape[0] in (1, batch))

    def may_hold_samples(self) -> bool:
        """Whether a build of its pattern also keeps apart the samples that its positions tell of."""
        return not self.is_band() and self.takes_positions(self.positions) and self.shape[2] == self.shape[3]

    def real_queries(self) -> Tensor | None:
        """Which queries are no padding: a bool [batch, queries], or None for all."""
        _, _, queries, keys = self.shape
        if self.padding is None or queries == keys:
            return self.padding
        return self.padding[:, (torch.arange(queries, device=self.device) + self.shift).clamp(0, keys - 1)]

    def restarts(self, positions: Tensor) -> Tensor:
        """The first query of each sample but a row's first. As for FlashAttention, it has the row's lowest position."""
        batch, _, queries, keys = self.shape
        positions, real = positions.to(self.device), self.real_queries()
        if real is not None:
            positions = positions.where(real, positions.max() + 1)
        lowest = positions.amin(1, keepdim=True)
        restarts = positions == lowest
        if queries != keys:  # after cached tokens, the lowest of the new ones need not be a first
            restarts = restarts & ((lowest == 0) | (self.shift == 0))
        if real is None:
            return (restarts & (torch.arange(queries, device=self.device) > 0)).expand(batch, -1)
        return restarts & real & (real.cumsum(1) > 1)

    def same_sample(self, restarts: Tensor) -> Tensor:
        """A bool of the mask's shape."""
        _, _, queries, keys = self.shape
        samples = restarts.cumsum(1)
        of_keys = samples[:, (torch.arange(keys, device=self.device) - self.shift).clamp(0, queries - 1)]
        return samples[:, None, :, None] == of_keys[:, None, None]

    def visible(self) -> Tensor:
        """The whole mask, as bool."""
        batch, _, queries, keys = self.shape
        rows, columns = torch.arange(queries, device=self.device)[:, None], torch.arange(keys, device=self.device)
        ends = keys if self.seqlens_kv is None else self.seqlens_kv.view(-1, 1, 1, 1)
        diagonal = rows if self.align == "top_left" else rows + (ends - queries)
        visible = columns < ends
        if self.window[0] is not None:
            visible = visible & (columns >= diagonal - self.window[0])
        if self.window[1] is not None:
            visible = visible & (columns <= diagonal + self.window[1])
        if (keep := self.bias()) is not None:
            visible = visible & keep
        elif self.cu_seqlens is not None:
            tokens = torch.arange(batch * keys, device=self.device, dtype=torch.int32)
            sequences = torch.bucketize(tokens, self.cu_seqlens, right=True).view(batch, 1, 1, keys)
            visible = visible & (sequences == sequences.mT)
        if self.positions is not None and self.takes_positions(self.positions):
            visible = visible & self.same_sample(self.restarts(self.positions))
        return visible.expand(self.shape)

    def additive(self) -> Tensor:
        if self.edited is not None and self.edited.is_floating_point():
            return self.edited
        zeros = torch.zeros(self.shape, dtype=self.float_dtype, device=self.device)
        return zeros.masked_fill_(
            ~self.visible() if self.edited is None else ~self.edited, torch.finfo(zeros.dtype).min
        )

    def tensor(self, operation: str = "") -> Tensor:
        """The mask for the operation of this name. Whatever adds a mask to scores means eager's."""
        if operation.strip("_") in ("add", "radd", "iadd"):
            return self.additive()
        if self.edited is not None:
            return self.edited
        return (
            self.visible().clone(memory_format=torch.contiguous_format) if self.dtype == torch.bool else self.additive()
        )

    def _receiver(self, method: str) -> Tensor:
        x = self.tensor(method)
        if method == "__setitem__" or (method.endswith("_") and not method.endswith("__")):
            self.edited, self.dtype = x, x.dtype
        return x

    def to(self, target: Any = None, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A model that is spread over devices moves each layer's arguments with this."""
        device = kwargs.get("device", target)
        if args or kwargs.keys() - {"device", "non_blocking"} or not isinstance(device, (str, int, torch.device)):
            converted: Tensor = self.tensor().to(*([] if target is None else [target]), *args, **kwargs)
            return converted
        tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        built = None if self.built is None else moved(self.built, torch.device(device))
        return dataclasses.replace(self, device=torch.device(device), built=built, samples=None, **tensors)

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._receiver(name), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Mask, lambda mask: mask.tensor(getattr(function, "__name__", "")), (args, kwargs or {})
        )
        return function(*args, **kwargs)


def _as_tensor_method(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask._receiver(name), name)(*args)


# Python looks operators up on the class, past __getattr__.
for _name in (
    *("getitem", "setitem", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg"),
    *("eq", "ne", "lt", "le", "gt", "ge", "invert", "and", "rand", "or", "ror", "xor", "rxor"),
):
    setattr(Mask, f"__{_name}__", _as_tensor_method(f"__{_name}__"))
