"""Dropout that uses few random bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def dropout(key: Array, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Zero each unit with probability `rate`, and scale the others so that the mean stays.

    Generating random bits is slow on a CPU, so each unit uses as few as the rate needs.
    """
    width = next((n for n in (1, 2, 4, 8) if (rate * 2.0**n).is_integer()), 16)
    shifts = np.arange(0, 32, width, dtype=np.uint32)
    words = jax.random.bits(key, (-(-x.size // len(shifts)), 1), jnp.uint32)
    draws = ((words >> shifts[None]) & (2**width - 1)).ravel()[: x.size].reshape(x.shape)
    return jnp.where(draws >= int(rate * 2**width), x / (1 - rate), 0)
