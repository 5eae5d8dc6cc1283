"""The layers that the models share."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from mmcap.kernels.lstm import lstm_scan, scan
from mmcap.kernels.matmul import linear
from mmcap.kernels.sharding import is_partitioned
from mmcap.models.cells import gru_step, lstm_step

glorot = nn.initializers.glorot_uniform()
Carry = tuple[Array, ...]  # (h, c) of an LSTM, or (h,) of a GRU


class Linear(nn.Module):
    """A linear map without a bias. Given several arrays, it computes W [x_1 ; x_2 ; ...]."""

    width: int
    bfloat16: bool = False

    @nn.compact
    def __call__(self, *parts: Float[Array, "*batch _inner"]) -> Float[Array, "*batch width"]:
        inner = sum(part.shape[-1] for part in parts)
        kernel = self.param("kernel", glorot, (inner, self.width))
        return linear(parts, jnp.asarray(kernel), self.bfloat16)


class RnnLayer(nn.Module):
    """One LSTM or GRU layer. Its input is as wide as its state, unless `input_width` is set."""

    hidden: int
    cell: str = "lstm"
    input_width: int | None = None
    bfloat16: bool = False

    def setup(self) -> None:
        # The forget gate, which is an LSTM's second, starts with a bias of 1.
        biases = jnp.array([0.0, 1.0, 0.0, 0.0] if self.cell == "lstm" else [0.0, 0.0, 0.0])
        gates = len(biases) * self.hidden
        # This is Glorot's scale for each gate's own square matrix, not for all side by side.
        each_gate = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")
        input_width = self.input_width or self.hidden
        self.input_kernel = self.param("input_kernel", each_gate, (input_width, gates))
        self.state_kernel = self.param("state_kernel", each_gate, (self.hidden, gates))
        self.bias = self.param("bias", lambda _: jnp.repeat(biases, self.hidden))

    def project(self, x: Float[Array, "*batch inner"]) -> Float[Array, "*batch gates"]:
        """W_x x + b, which is what the input adds to the gates."""
        if is_partitioned(x):
            return x @ self.input_kernel + jnp.expand_dims(self.bias, range(x.ndim - 1))
        rows = x.reshape(-1, x.shape[-1]) @ self.input_kernel + self.bias[None]
        return rows.reshape(*x.shape[:-1], -1)

    def scan(self, x: Float[Array, "steps batch inner"], carry: Carry) -> Carry:
        """Read a whole sequence, and return the carry after every step."""
        kernel = self.state_kernel
        if self.cell == "lstm":
            h, c = carry
            return lstm_scan(x, self.input_kernel, self.bias, kernel, h, c, self.bfloat16)

        def step(h: Array, inputs: Array) -> tuple[Array, Array]:
            h = gru_step(inputs, kernel, h)
            return h, h

        _, states = scan(step, carry[0], self.project(x))
        return (states,)

    def step(self, projected: Float[Array, "*batch gates"], carry: Carry) -> Carry:
        """Take one step on the result of `project`."""
        if self.cell == "lstm":
            return lstm_step(projected, self.state_kernel, *carry)
        return (gru_step(projected, self.state_kernel, *carry),)
