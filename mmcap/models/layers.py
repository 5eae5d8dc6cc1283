"""The layers that the models share."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from mmcap.kernels.lstm import gru_scan, gru_step, lstm_scan, lstm_step, project
from mmcap.kernels.matmul import product

glorot = nn.initializers.glorot_uniform()
Carry = tuple[Array, ...]  # (h, c) of an LSTM, (h,) of a GRU


def dropout(module: nn.Module, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Inverted dropout. Random bits are dear, so a unit takes as few as express the rate."""
    if rate == 0 or not module.has_rng("dropout"):
        return x
    width = next((n for n in (1, 2, 4, 8) if (rate * 2**n).is_integer()), 16)
    shifts = np.arange(0, 32, width, dtype=np.uint32)
    words = jax.random.bits(module.make_rng("dropout"), (-(-x.size // len(shifts)), 1), jnp.uint32)
    draws = ((words >> shifts[None]) & (2**width - 1)).ravel()[: x.size].reshape(x.shape)
    return jnp.where(draws >= int(rate * 2**width), x / (1 - rate), 0)


class Linear(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inner"]) -> Float[Array, "*batch width"]:
        kernel = self.param("kernel", glorot, (x.shape[-1], self.width))
        return product(x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], self.width)


class Recurrent(nn.Module):
    """One LSTM or GRU layer. Its input is as wide as its state, unless `inner` says otherwise."""

    hidden: int
    cell: str = "lstm"
    inner: int | None = None

    def setup(self) -> None:
        # An LSTM's forget gate, its second, starts with a bias of 1.
        biases = jnp.array([0.0, 1.0, 0.0, 0.0] if self.cell == "lstm" else [0.0, 0.0, 0.0])
        shape = (self.hidden, len(biases) * self.hidden)
        # Glorot's scale for each gate's own square matrix, not for all of them side by side.
        each_gate = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")
        inner = self.inner or self.hidden
        self.input_kernel = self.param("input_kernel", each_gate, (inner, shape[1]))
        self.state_kernel = self.param("state_kernel", each_gate, shape)
        self.bias = self.param("bias", lambda _: jnp.repeat(biases, self.hidden))

    @property
    def carried(self) -> int:
        return 2 if self.cell == "lstm" else 1

    def project(self, x: Float[Array, "*batch inner"]) -> Float[Array, "*batch gates"]:
        return project(x, self.input_kernel, self.bias)

    def scan(self, x: Float[Array, "steps batch inner"], carry: Carry) -> Carry:
        """The carry after every step."""
        if self.cell == "lstm":
            return lstm_scan(x, self.input_kernel, self.bias, self.state_kernel, *carry)
        return (gru_scan(self.project(x), self.state_kernel, *carry),)

    def step(self, gates: Float[Array, "*batch gates"], carry: Carry) -> Carry:
        """One step on an input that is already projected."""
        if self.cell == "lstm":
            return lstm_step(gates, self.state_kernel, *carry)
        return (gru_step(gates, self.state_kernel, *carry),)
