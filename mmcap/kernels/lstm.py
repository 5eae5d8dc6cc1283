"""LSTM and GRU recurrences.

Only the recurrent matmul has to run step by step. The input projection happens once before the
scan, and the LSTM's hand-written backward pass leaves each weight gradient to one matmul after it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mmcap.base import devices
from mmcap.kernels.matmul import matmul, transposed

Hidden = Float[Array, "*batch hidden"]
Gates = Float[Array, "*batch gates"]
Kernel = Float[Array, "hidden gates"]
InputKernel = Float[Array, "inner gates"]
InputSteps = Float[Array, "steps batch inner"]
HiddenSteps = Float[Array, "steps batch hidden"]
GateSteps = Float[Array, "steps batch gates"]
Start = Float[Array, "batch hidden"]
Bias = Float[Array, " gates"]
Pair = tuple[Array, Array]

_UNROLL = 32


def _scan(step: Callable[..., Any], carry: Any, inputs: Any, reverse: bool = False) -> Any:
    """Unrolled on an accelerator, where XLA can then launch the steps as one command buffer."""
    return lax.scan(step, carry, inputs, reverse=reverse, unroll=1 if devices.on_cpu() else _UNROLL)


def project(x: Float[Array, "*batch inner"], kernel: InputKernel, bias: Bias) -> Gates:
    """x W + b: what the inputs add to the gates."""
    return (x.reshape(-1, len(kernel)) @ kernel + bias[None]).reshape(*x.shape[:-1], -1)


def _activate(gates: Gates) -> Gates:
    """The input, forget, candidate and output gates, in that order, by one pass of tanh.

    The candidate is tanh(x), and each of the others sigmoid(x) = tanh(x / 2) / 2 + 1 / 2.
    """
    scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), gates.shape[-1] // 4)
    scale = scale.reshape(*[1] * (gates.ndim - 1), -1)
    return jnp.tanh(gates * scale) * scale + (1 - scale)


def _advance(gates: Gates, c: Hidden) -> tuple[Hidden, Hidden]:
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = f * c + i * g
    return o * jnp.tanh(c), c


def lstm_step(inputs: Gates, kernel: Kernel, h: Hidden, c: Hidden) -> tuple[Hidden, Hidden]:
    """c' = f c + i g and h' = o tanh(c'), with the gates taken from inputs + h W."""
    return _advance(_activate(inputs + h @ kernel), c)


def gru_step(inputs: Gates, kernel: Kernel, h: Hidden) -> Hidden:
    """h' = (1 - z) tanh(x_n + r (h W_n)) + z h, with reset gate r and update gate z."""
    x_r, x_z, x_n = jnp.split(inputs, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(h @ kernel, 3, axis=-1)
    r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
    return (1 - z) * jnp.tanh(x_n + r * h_n) + z * h


def gru_scan(inputs: GateSteps, kernel: Kernel, h: Start) -> HiddenSteps:
    """Return h after every step."""

    def step(h: Array, x: Array) -> Pair:
        h = gru_step(x, kernel, h)
        return h, h

    return _scan(step, h, inputs)[1]


def plain_lstm_scan(
    x: InputSteps, input_kernel: InputKernel, bias: Bias, kernel: Kernel, h: Start, c: Start
) -> tuple[HiddenSteps, HiddenSteps]:
    """Return h and c after every step. This is the definition that `lstm_scan` is held to."""

    def step(state: Pair, inputs: Array) -> tuple[Pair, Pair]:
        state = lstm_step(inputs, kernel, *state)
        return state, state

    return _scan(step, (h, c), project(x, input_kernel, bias))[1]


def _forward(
    x: Array, input_kernel: Array, bias: Array, kernel: Array, h0: Array, c0: Array
) -> tuple[Pair, tuple[Array, ...]]:
    def step(state: Pair, inputs: Array) -> tuple[Pair, tuple[Array, ...]]:
        gates = _activate(inputs + matmul(state[0], kernel))
        state = _advance(gates, state[1])
        return state, (*state, gates)

    inputs = matmul(x.reshape(-1, len(input_kernel)), input_kernel) + bias[None]
    h, c, gates = _scan(step, (h0, c0), inputs.reshape(*x.shape[:2], -1))[1]
    return (h, c), (x, input_kernel, kernel, h0, c0, h, c, gates)


def _backward(saved: tuple[Array, ...], cotangents: Pair) -> tuple[Array, ...]:
    x, input_kernel, kernel, h0, c0, h, c, gates = saved
    back = transposed(kernel)

    def step(carry: Pair, xs: tuple[Array, ...]) -> tuple[Pair, Array]:
        dh_out, dc_out, gates, c, c_before = xs
        i, f, g, o = jnp.split(gates, 4, axis=-1)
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
        return (matmul(d_gates, back), dc * f), d_gates

    h_before = jnp.concatenate([h0[None], h[:-1]])
    c_before = jnp.concatenate([c0[None], c[:-1]])
    (dh0, dc0), d_gates = _scan(
        step,
        (jnp.zeros_like(h0), jnp.zeros_like(c0)),
        (*cotangents, gates, c, c_before),
        reverse=True,
    )
    d_gates = d_gates.reshape(-1, kernel.shape[1])
    d_input_kernel, d_kernel = (
        matmul(transposed(read.reshape(len(d_gates), -1)), d_gates) for read in (x, h_before)
    )
    dx = matmul(d_gates, input_kernel.T).reshape(x.shape)
    return dx, d_input_kernel, d_gates.sum(axis=0), d_kernel, dh0, dc0


lstm_scan = jax.custom_vjp(plain_lstm_scan)
lstm_scan.defvjp(_forward, _backward)
