"""Regard for JAX, on CPUs and NVIDIA GPUs. It needs no torch."""

from regard.jax._attention import attention
from regard.jax._drop_ins import dot_product_attention, flax_attention
from regard.jax._mask import Mask

__all__ = ["Mask", "attention", "dot_product_attention", "flax_attention"]
