"""regard.flash_attn.install."""

import os
import sys

from regard.flash_attn import _transformers
from regard.flash_attn._startup import _regard_finder


def install(*, replace: bool = False) -> None:
    """Makes imports of FlashAttention-2 and 3 give Regard, in this process and the Python processes that it starts.

    That covers `flash_attn`, `flash_attn.flash_attn_interface`, `flash_attn.bert_padding`, `flash_attn_interface`,
    `flash_attn_3.flash_attn_interface`, their package metadata, and transformers' use of them. A second call does
    no harm.

    Args:
        replace: Hides a real FlashAttention, with those of its submodules that Regard lacks.

    Raises:
        ImportError: A real FlashAttention is already imported, or it is installed and `replace` is false.
    """
    _regard_finder.check(replace)
    replace = _regard_finder.activate(replace)
    _transformers.look_again()
    _pass_on_to_children(replace)


def _pass_on_to_children(replace: bool) -> None:
    """_startup/sitecustomize.py reads these variables."""
    os.environ["REGARD_FLASH_ATTN_PREFIX"] = sys.prefix
    if replace:
        os.environ["REGARD_FLASH_ATTN_REPLACE"] = "1"
    else:
        os.environ.pop("REGARD_FLASH_ATTN_REPLACE", None)
    startup, listed = os.path.dirname(_regard_finder.__file__), os.environ.get("PYTHONPATH")
    others = [folder for folder in listed.split(os.pathsep) if folder != startup] if listed else []
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])
