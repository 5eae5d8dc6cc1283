"""LSTM and GRU recurrences over inputs that are already projected to the gates.

Only the recurrent matmul has to run step by step. The input projection happens once before the
scan, and the LSTM's hand-written backward pass leaves its weight gradient to one matmul after it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Hidden = Float[Array, "*batch hidden"]
Gates = Float[Array, "*batch gates"]
Kernel = Float[Array, "hidden gates"]
HiddenSteps = Float[Array, "steps batch hidden"]
GateSteps = Float[Array, "steps batch gates"]
Start = Float[Array, "batch hidden"]


def _activate(gates: Gates) -> tuple[Hidden, Hidden, Hidden, Hidden]:
    """Split into the input, forget, candidate and output gates, in PyTorch's order."""
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    return jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)


def _advance(gates: Gates, c: Hidden) -> tuple[Hidden, Hidden]:
    i, f, g, o = _activate(gates)
    c = f * c + i * g
    return o * jnp.tanh(c), c


def lstm_step(inputs: Gates, kernel: Kernel, h: Hidden, c: Hidden) -> tuple[Hidden, Hidden]:
    """c' = f c + i g and h' = o tanh(c'), with the gates taken from inputs + h W."""
    return _advance(inputs + h @ kernel, c)


def gru_step(inputs: Gates, kernel: Kernel, h: Hidden) -> Hidden:
    """h' = (1 - z) tanh(x_n + r (h W_n)) + z h, with reset gate r and update gate z."""
    x_r, x_z, x_n = jnp.split(inputs, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(h @ kernel, 3, axis=-1)
    r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
    return (1 - z) * jnp.tanh(x_n + r * h_n) + z * h


def gru_scan(inputs: GateSteps, kernel: Kernel, h: Start) -> HiddenSteps:
    """Return h after every step."""

    def step(h: Array, x: Array) -> tuple[Array, Array]:
        h = gru_step(x, kernel, h)
        return h, h

    return lax.scan(step, h, inputs)[1]


def plain_lstm_scan(
    inputs: GateSteps, kernel: Kernel, h: Start, c: Start
) -> tuple[HiddenSteps, HiddenSteps]:
    """Return h and c after every step. This is the definition that `lstm_scan` is held to."""

    def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        state = lstm_step(x, kernel, *state)
        return state, state

    return lax.scan(step, (h, c), inputs)[1]


def _forward(
    inputs: Array, kernel: Array, h0: Array, c0: Array
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        gates = x + state[0] @ kernel
        state = _advance(gates, state[1])
        return state, (*state, gates)

    h, c, gates = lax.scan(step, (h0, c0), inputs)[1]
    return (h, c), (kernel, h0, c0, h, c, gates)


def _backward(saved: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array, ...]:
    kernel, h0, c0, h, c, gates = saved
    transposed = lax.optimization_barrier(kernel.T)  # or XLA transposes it again at every step

    def step(carry: tuple[Array, Array], xs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        dh_out, dc_out, gates, c, c_before = xs
        i, f, g, o = _activate(gates)
        squashed = jnp.tanh(c)
        dh = carry[0] + dh_out
        dc = carry[1] + dc_out + dh * o * (1 - squashed**2)
        d_gates = jnp.concatenate(
            [
                dc * g * i * (1 - i),
                dc * c_before * f * (1 - f),
                dc * i * (1 - g**2),
                dh * squashed * o * (1 - o),
            ],
            axis=-1,
        )
        return (d_gates @ transposed, dc * f), d_gates

    h_before = jnp.concatenate([h0[None], h[:-1]])
    c_before = jnp.concatenate([c0[None], c[:-1]])
    (dh0, dc0), d_gates = lax.scan(
        step,
        (jnp.zeros_like(h0), jnp.zeros_like(c0)),
        (*cotangents, gates, c, c_before),
        reverse=True,
    )
    d_kernel = h_before.reshape(-1, kernel.shape[0]).T @ d_gates.reshape(-1, kernel.shape[1])
    return d_gates, d_kernel, dh0, dc0


lstm_scan = jax.custom_vjp(plain_lstm_scan)
lstm_scan.defvjp(_forward, _backward)
