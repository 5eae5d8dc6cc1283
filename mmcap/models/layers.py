"""The layers that the models share."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from mmcap.kernels.lstm import lstm_scan, scan
from mmcap.kernels.matmul import is_partitioned, linear, weighted_sum
from mmcap.kernels.top_k import IMPOSSIBLE

glorot = nn.initializers.glorot_uniform()
Carry = tuple[Array, ...]  # (h, c) of an LSTM, or (h,) of a GRU
Hidden = Float[Array, "*batch hidden"]
Gates = Float[Array, "*batch gates"]  # W_x x_t + b, for all the gates side by side
Kernel = Float[Array, "hidden gates"]  # W_h likewise


def dropout(key: Array, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Zero each unit with probability `rate`, and scale the others so that the mean stays.

    Generating random bits is slow on a CPU, so each unit uses as few as the rate needs.
    """
    width = next((n for n in (1, 2, 4, 8) if (rate * 2.0**n).is_integer()), 16)
    shifts = np.arange(0, 32, width, dtype=np.uint32)
    words = jax.random.bits(key, (-(-x.size // len(shifts)), 1), jnp.uint32)
    draws = ((words >> shifts[None]) & (2**width - 1)).ravel()[: x.size].reshape(x.shape)
    return jnp.where(draws >= int(rate * 2**width), x / (1 - rate), 0)


def take_steps(
    x: Float[Array, "steps batch width"], steps: Int[Array, "chosen batch"]
) -> Float[Array, "chosen batch width"]:
    """Each row's values at its own steps."""
    if is_partitioned(x):  # this tells the compiler that no row reads another
        return jnp.take_along_axis(x, steps[..., None], axis=0)
    return x[steps, jnp.arange(x.shape[1])[None]]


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


class Linear(nn.Module):
    """A linear map without a bias. Given several arrays, it computes W [x_1 ; x_2 ; ...]."""

    width: int

    @nn.compact
    def __call__(self, *parts: Float[Array, "*batch _inner"]) -> Float[Array, "*batch width"]:
        inner = sum(part.shape[-1] for part in parts)
        kernel = self.param("kernel", glorot, (inner, self.width))
        return linear(parts, jnp.asarray(kernel))


class RnnLayer(nn.Module):
    """One LSTM or GRU layer. Its input is as wide as its state, unless `input_width` is set."""

    hidden: int
    cell: str = "lstm"
    input_width: int | None = None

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
            return lstm_scan(x, self.input_kernel, self.bias, kernel, h, c)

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


class FeedForward(nn.Module):
    """W_2 relu(W_1 norm(x)). It is twice as wide inside, unless `width` is set."""

    width: int | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        width = self.width or 2 * x.shape[-1]
        inner = Linear(width, name="up")(nn.LayerNorm(name="norm")(x))
        return Linear(x.shape[-1], name="down")(jax.nn.relu(inner))


def softmax_over(scores: Array, seen: Array) -> Array:
    """The softmax over the last axis where `seen` is true. If it never is, the result is zero."""
    return jax.nn.softmax(jnp.where(seen, scores, IMPOSSIBLE)) * seen


class CrossAttention(nn.Module):
    """Scaled dot-product attention with several heads. With nothing present, it gives zeros."""

    hidden: int
    heads: int

    def setup(self) -> None:
        self.norm = nn.LayerNorm()
        self.query, self.key, self.value, self.out = (Linear(self.hidden) for _ in range(4))

    def _by_head(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)

    def keys_and_values(self, items: Float[Array, "batch items hidden"]) -> tuple[Array, Array]:
        """The keys and values, by image and head."""
        return self._by_head(self.key(items)), self._by_head(self.value(items))

    def __call__(
        self,
        x: Float[Array, "batch queries hidden"],
        memory: tuple[Array, Array],
        seen: Bool[Array, "#batch #queries items"],
    ) -> tuple[Float[Array, "batch queries hidden"], Float[Array, "batch queries items"]]:
        """The result, and the mean of the heads' weights."""
        keys, values = memory
        queries = self._by_head(self.query(self.norm(x))) / keys.shape[-1] ** 0.5
        scores = jnp.einsum("bhqd,bhid->bhqi", queries, keys)
        weights = softmax_over(scores, seen[:, None])
        context = weighted_sum(weights, values)
        return self.out(context.swapaxes(1, 2).reshape(x.shape)), weights.mean(axis=1)


OWN_SHARE, MOST_AXES = 0.5, 256  # of `Recall`


class Recall(nn.Module):
    """Moves an image vector toward the remembered captions that match it, as DeCap does.

        a = softmax(C K v)        v' = v / 2 + a C V + b

    Each row of C is the SigLIP vector of a training caption, on its principal axes. K puts the
    image vector v on those axes and divides by a temperature, and V turns a caption into an image
    vector. A model that learnt from captions alone reads v' better than v. `mmcap remember` sets
    these weights, and training does not.
    """

    captions: int

    @nn.compact
    def __call__(self, image: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        width, zeros = image.shape[1], nn.initializers.zeros
        axes = min(width, MOST_AXES)
        codes = self.param("codes", zeros, (self.captions, axes))
        keys = self.param("keys", zeros, (width, axes))
        values = self.param("values", zeros, (axes, width))
        bias = self.param("bias", zeros, (width,))
        weights = jax.nn.softmax(image @ keys @ codes.T)
        return OWN_SHARE * image + weights @ codes @ values + bias[None]
