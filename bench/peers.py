"""The peers, and which of them are installed. Nothing here imports one."""

import importlib.util
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from typing import Any


@dataclass(frozen=True)
class Peer:
    title: str
    colour: str
    contender: str  # its class
    modules: tuple[str, ...] = ("torch",)
    environment: Mapping[str, str] = field(default_factory=dict)

    def make(self) -> Any:
        return pkgutil.resolve_name(f"bench.{self.contender}")()

    def missing(self) -> str | None:
        return next((module for module in self.modules if not _is_installed(module)), None)


ONE_COMPILER = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # every core has a worker already
SHARED_KERNELS = {"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}
OPEN_ENGINES = {"CUDNN_FRONTEND_ENABLE_FROST_ENGINES": "1"}
ANY_VERSION = {"FLASHINFER_DISABLE_VERSION_CHECK": "1"}

PEERS = {
    "fa4": Peer(
        "FlashAttention-4",
        "#7b4fb5",
        "flash_peers:FlashAttention4",
        ("flash_attn.cute", "cutlass"),
        ONE_COMPILER | SHARED_KERNELS,
    ),
    "fa3": Peer("FlashAttention-3", "#2a6fbb", "flash_peers:FlashAttention3", ("flash_attn_3",)),
    "cudnn": Peer("cuDNN", "#4f9a3c", "cudnn_peer:Cudnn", ("cudnn",)),
    "frost": Peer("cuDNN's open engines", "#1f9e9a", "cudnn_peer:Frost", ("cudnn.frost", "cutlass"), OPEN_ENGINES),
    "flashinfer": Peer("FlashInfer", "#c2478f", "flash_peers:FlashInfer", ("flashinfer",), ANY_VERSION),
    "fa2": Peer("FlashAttention-2", "#d9822b", "flash_peers:FlashAttention2"),
    "sdpa": Peer("torch's default", "#c23b33", "torch_peers:Sdpa", environment=ONE_COMPILER),
    "flex": Peer("FlexAttention", "#8a6d3b", "torch_peers:Flex", ("triton",), ONE_COMPILER),
}


def _is_installed(module: str) -> bool:
    """find_spec would import a submodule's package, which may open the GPU. Workers could then not be forked."""
    package, _, part = module.partition(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not part:
        return spec is not None
    return any(PathFinder.find_spec(part, [folder]) for folder in spec.submodule_search_locations or ())


def choose_peers(asked: Sequence[str] | None) -> list[str]:
    chosen = []
    for name, peer in PEERS.items():
        if asked is not None and name not in asked:
            continue
        if not (module := peer.missing()):
            chosen.append(name)
        elif asked is None:
            print(f"{name} is not timed: the module {module} is not installed", file=sys.stderr)
        else:
            raise ValueError(f"--peers names {name}, but the module {module} is not installed")
    return chosen
