"""Repeats the parent's regard.flash_attn.install(), and then makes way for the sitecustomize that this one hides."""

import os
import sys

# A child in another environment may have no Regard, and a FlashAttention of its own.
if os.environ.get("REGARD_FLASH_ATTN_PREFIX") == sys.prefix:
    __import__("_regard_finder").activate(replace="REGARD_FLASH_ATTN_REPLACE" in os.environ)

sys.path.remove(os.path.dirname(__file__))
del sys.modules["sitecustomize"]
__import__("sitecustomize")  # if there is none, Python takes the error for the absence of this one
