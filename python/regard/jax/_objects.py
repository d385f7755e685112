"""The parts of JAX that the C extension uses. `_C.bind_jax` reads this module's names."""

import jax
import jax.numpy as jnp

Tensor = jax.Array

# Indexed by regard_dtype, and then by the binding's own three.
_NAMES = "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "float64", "int32", "int64", "uint8"
DTYPES = (None, *map(jnp.dtype, _NAMES))
