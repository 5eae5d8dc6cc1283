"""An LSTM over a whole sequence, with a hand-written gradient.

Only the recurrent matmul has to run step by step. The inputs are projected once before the scan,
and the backward pass leaves each weight gradient to one matmul after it. The plain definition is
`lstm_step` in `models/layers.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mmcap.kernels.matmul import (
    in_bfloat16,
    is_partitioned,
    is_plain,
    matmul,
    times_transpose,
    transposed,
)

Hidden = Float[Array, "batch hidden"]
Gates = Float[Array, "batch gates"]
Pair = tuple[Array, Array]

_UNROLL = 32


def scan(step: Callable[..., Any], carry: Any, inputs: Any, reverse: bool = False) -> Any:
    """`lax.scan`, unrolled on an accelerator so that XLA can launch the steps all at once."""
    rolled = partial(lax.scan, step, reverse=reverse)
    if jax.export.is_symbolic_dim(jax.tree.leaves(inputs)[0].shape[0]):  # in an export
        return rolled(carry, inputs)
    return lax.platform_dependent(
        carry, inputs, cpu=rolled, default=partial(rolled, unroll=_UNROLL)
    )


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


def _as_rows(array: Float[Array, "steps batch width"], x: Array) -> Float[Array, "rows width"]:
    """Merge the steps and the batch. The batch goes first only if the input x is partitioned."""
    return (array.swapaxes(0, 1) if is_partitioned(x) else array).reshape(-1, array.shape[2])


def _by_step(rows: Float[Array, "rows width"], x: Array) -> Float[Array, "steps batch width"]:
    """Undo `_as_rows`."""
    steps, batch, _ = x.shape
    if is_partitioned(x):
        return rows.reshape(batch, steps, -1).swapaxes(0, 1)
    return rows.reshape(steps, batch, -1)


def _forward(
    x: Array, input_kernel: Array, bias: Array, kernel: Array, h0: Array, c0: Array, bfloat16: bool
) -> tuple[Pair, tuple[Array, ...]]:
    def step(state: Pair, inputs: Array) -> tuple[Pair, tuple[Array, ...]]:
        h, c = state
        gates = _activate(inputs + matmul(h, kernel, bfloat16))
        h, c = _advance(gates, c)
        return (h, c), (h, c, gates)

    inputs = matmul(_as_rows(x, x), input_kernel, bfloat16) + bias[None]
    _, (h, c, gates) = scan(step, (h0, c0), _by_step(inputs, x))
    return (h, c), (x, input_kernel, kernel, h0, c0, h, c, gates)


def _backward(bfloat16: bool, saved: tuple[Array, ...], cotangents: Pair) -> tuple[Array, ...]:
    x, input_kernel, kernel, h0, c0, h, c, gates = saved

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
        return (times_transpose(d_gates, kernel, bfloat16), dc * f), d_gates

    h_before = jnp.concatenate([h0[None], h[:-1]])
    c_before = jnp.concatenate([c0[None], c[:-1]])
    (dh0, dc0), d_gates = scan(
        step,
        (jnp.zeros_like(h0), jnp.zeros_like(c0)),
        (*cotangents, gates, c, c_before),
        reverse=True,
    )
    d_gates = _as_rows(d_gates, x)
    d_input_kernel, d_kernel = (
        matmul(transposed(_as_rows(read, x)), d_gates, bfloat16) for read in (x, h_before)
    )
    dx = _by_step(matmul(d_gates, input_kernel.T, bfloat16), x)
    return dx, d_input_kernel, d_gates.sum(axis=0), d_kernel, dh0, dc0


_scan = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(6,))
_scan.defvjp(_forward, _backward)


def lstm_scan(
    x: Float[Array, "steps batch inner"],
    input_kernel: Float[Array, "inner gates"],
    bias: Float[Array, " gates"],
    kernel: Float[Array, "hidden gates"],
    h: Hidden,
    c: Hidden,
) -> tuple[Float[Array, "steps batch hidden"], Float[Array, "steps batch hidden"]]:
    """Return h and c after every step."""
    arguments = (x, input_kernel, bias, kernel, h, c, in_bfloat16.value)
    return _forward(*arguments)[0] if is_plain.value else _scan(*arguments)
