"""One step of an LSTM and of a GRU.

`inputs` is W_x x_t + b for all the gates side by side, and `kernel` is W_h likewise.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Hidden = Float[Array, "*batch hidden"]
Gates = Float[Array, "*batch gates"]
Kernel = Float[Array, "hidden gates"]


def lstm_step(inputs: Gates, kernel: Kernel, h: Hidden, c: Hidden) -> tuple[Hidden, Hidden]:
    """Return the next h and c (MAT, eq. 8-13; the function f of Elliott et al.'s eq. 2)."""
    i, f, g, o = jnp.split(inputs + h @ kernel, 4, axis=-1)
    i = jax.nn.sigmoid(i)  # eq. 8, the input gate
    f = jax.nn.sigmoid(f)  # eq. 9, the forget gate
    o = jax.nn.sigmoid(o)  # eq. 10, the output gate
    g = jnp.tanh(g)  # eq. 11, the candidate; the paper prints a sigmoid here
    c = f * c + i * g  # eq. 12
    h = o * jnp.tanh(c)  # eq. 13
    return h, c


def gru_step(inputs: Gates, kernel: Kernel, h: Hidden) -> Hidden:
    """Return the next h, as PyTorch's GRU defines it, with a reset gate r and an update gate z."""
    x_r, x_z, x_n = jnp.split(inputs, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(h @ kernel, 3, axis=-1)
    r = jax.nn.sigmoid(x_r + h_r)
    z = jax.nn.sigmoid(x_z + h_z)
    return (1 - z) * jnp.tanh(x_n + r * h_n) + z * h
