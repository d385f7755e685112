"""The import hook that gives Regard's functions FlashAttention's module names and package metadata.

A child process loads this file at its start, outside the package. So it imports next to nothing until it is asked:
the program must find torch unloaded, and its own modules ahead of the standard library's.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False  # without importing typing
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType
    from typing import Any

# Each module's source in regard.flash_attn. FlashAttention-3's package holds nothing but its submodule.
SOURCES = {
    "flash_attn": "_v2",
    "flash_attn.flash_attn_interface": "_v2",
    "flash_attn.bert_padding": "_bert_padding",
    "flash_attn_interface": "_v3",
    "flash_attn_3": None,
    "flash_attn_3.flash_attn_interface": "_v3",
}
# The release whose interface each package follows.
VERSIONS = {"flash_attn": "2.8.3", "flash_attn_interface": "3.0.0", "flash_attn_3": "3.0.0"}
TRANSFORMERS_CHECKS = "transformers.modeling_flash_attention_utils"


def _is_ours(finder: object) -> bool:
    """Not by isinstance, since a process may hold this file under two names."""
    return hasattr(finder, "replaces_flash_attn")


def _other_spec(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    finders = (finder for finder in sys.meta_path if not _is_ours(finder) and hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


def _refuse_to_hide(name: str) -> None:
    if real := _other_spec(name):
        place = real.origin or ", ".join(real.submodule_search_locations or ())
        raise ImportError(
            f"Regard would hide the {name} at {place}; to allow that, call regard.flash_attn.install(replace=True) "
            "or run python -m regard --replace"
        )


class _TransformersLoader:
    """Runs the module in which transformers looks for FlashAttention, and then amends what it found."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        import_module("regard.flash_attn._transformers").admit_regard(module)


class Finder:
    def __init__(self) -> None:
        self.replaces_flash_attn = False

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == TRANSFORMERS_CHECKS:
            spec: Any = _other_spec(name, path)
            if spec:
                spec.loader = _TransformersLoader(spec.loader)
            return spec
        if name.partition(".")[0] not in VERSIONS:
            return None
        if name not in SOURCES:
            # Under the missing module's own name, `from ... import` would swap this error for one that gives no cause.
            message = f"Regard stands in for FlashAttention, and does not provide {name}"
            raise ModuleNotFoundError(message, name=name.rpartition(".")[0])
        if name in VERSIONS and not self.replaces_flash_attn:  # sys.path may have grown since `activate`
            _refuse_to_hide(name)
        # All are packages, so that a name which one of them lacks is sought as a submodule, and gets the error above.
        return ModuleSpec(name, self, origin="regard", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        name, names = module.__name__, vars(module)
        if stem := SOURCES[name]:
            source = import_module(f"regard.flash_attn.{stem}")
            names.update({key: getattr(source, key) for key in (*source.__all__, "__all__", "__doc__", "__file__")})
        if name in VERSIONS:
            names["__version__"] = VERSIONS[name]
        if name == "flash_attn":  # as in the real one, the attribute needs no import of its own
            import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: DistributionFinder.Context) -> Iterable[Distribution]:
        """An installer names the folders that it asks about, and so is not told that FlashAttention is installed."""
        if context.path is not sys.path:
            return []
        wanted = (context.name or "").lower().replace("-", "_").replace(".", "_")
        packages = {"flash_attn": "flash_attn", "flash_attn_3": "flash_attn_3 flash_attn_interface"}
        return [_distribution(name, modules) for name, modules in packages.items() if wanted in ("", name)]


def _distribution(name: str, modules: str) -> Distribution:
    from importlib.metadata import Distribution
    from pathlib import Path

    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSIONS[name]}\nSummary: Regard's stand-in\n",
        "top_level.txt": modules,
    }

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return StandIn()


def activate(replace: bool) -> bool:
    """Puts a finder first on sys.meta_path unless one is there. Returns whether it replaces a real FlashAttention."""
    finder: Any = next(filter(_is_ours, sys.meta_path), None) or Finder()
    finder.replaces_flash_attn |= replace
    if finder not in sys.meta_path:
        sys.meta_path.insert(0, finder)
    return bool(finder.replaces_flash_attn)


def check(replace: bool) -> None:
    """Raises ImportError if a real FlashAttention is in the way."""
    replace |= any(getattr(finder, "replaces_flash_attn", False) for finder in sys.meta_path)
    for name in VERSIONS:
        module = sys.modules.get(name)
        if module and not _is_ours(getattr(module, "__loader__", None)):
            raise ImportError(f"{name} is already imported, and Regard cannot take its place; call install() earlier")
        if not replace:
            _refuse_to_hide(name)
