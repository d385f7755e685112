"""Regard as an attention backend of vLLM: `vllm serve MODEL --attention-backend REGARD`, or for MLA `REGARD_MLA`.

Every process of vLLM calls `register`, whichever backend it uses. So that only names a class, and never fails.
"""

import logging
from typing import Any

__all__ = ["register"]


def register() -> Any:
    """Adds REGARD to vLLM's attention backends, and returns that member of its enum. vLLM calls this itself."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        AttentionBackendEnum = None
    if not hasattr(AttentionBackendEnum, "register"):
        logging.getLogger(__name__).warning("The attention backend REGARD is not offered: it needs vLLM 0.36")
        return None
    if "REGARD" not in AttentionBackendEnum.__members__:
        register_backend("REGARD", "regard.vllm._backend.RegardBackend")
        # A spawned engine unpickles its configuration before it loads any plug-in, and would not know this member.
        AttentionBackendEnum.REGARD.__reduce_ex__ = lambda _protocol: (register, ())
        _register_mla()
    return AttentionBackendEnum.REGARD


def _register_mla() -> None:
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend("REGARD_MLA", "regard.vllm._mla.RegardMLABackend")
    register_mla_prefill_backend("REGARD", "regard.vllm._mla.RegardMLAPrefill")
    for member in AttentionBackendEnum.REGARD_MLA, MLAPrefillBackendEnum.REGARD:
        member.__reduce_ex__ = lambda _protocol, member=member: (_registered, (type(member), member.name))


def _registered(enum: Any, name: str) -> Any:
    register()
    return enum[name]
