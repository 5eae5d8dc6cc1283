"""The blocks of the translator and the Transformer. Each is a residual branch with a norm first."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from mmcap.kernels.matmul import weighted_sum
from mmcap.kernels.sharding import take_steps
from mmcap.kernels.top_k import IMPOSSIBLE
from mmcap.models.layers import Carry, Linear, RnnLayer


class FeedForward(nn.Module):
    """W_2 relu(W_1 norm(x)). It is twice as wide inside, unless `width` is set."""

    bfloat16: bool = False
    width: int | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        width = self.width or 2 * x.shape[-1]
        inner = Linear(width, self.bfloat16, name="up")(nn.LayerNorm(name="norm")(x))
        return Linear(x.shape[-1], self.bfloat16, name="down")(jax.nn.relu(inner))


class Bidirectional(nn.Module):
    """W [LSTM from the left ; LSTM from the right], each half as wide as x."""

    bfloat16: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "steps batch hidden"], lengths: Int[Array, " batch"]
    ) -> Float[Array, "steps batch hidden"]:
        steps, batch, hidden = x.shape
        left, right = (
            RnnLayer(hidden // 2, input_width=hidden, bfloat16=self.bfloat16, name=n)
            for n in ("left", "right")
        )
        start = (jnp.zeros((batch, hidden // 2)),) * 2
        # Each sentence is reversed within its own length, so that its padding stays last.
        reversed_order = (lengths[None] - 1 - jnp.arange(steps)[:, None]) % steps
        x = nn.LayerNorm(name="norm")(x)
        forward, _ = left.scan(x, start)
        backward, _ = right.scan(take_steps(x, reversed_order), start)
        backward = take_steps(backward, reversed_order)
        return Linear(hidden, self.bfloat16, name="out")(forward, backward)


class DecoderLstm(nn.Module):
    """W LSTM(norm(x)), starting from c = W_c summary and h = tanh(c)."""

    hidden: int
    bfloat16: bool = False

    def setup(self) -> None:
        self.norm, self.lstm = nn.LayerNorm(), RnnLayer(self.hidden, bfloat16=self.bfloat16)
        self.first, self.out = (
            Linear(self.hidden, self.bfloat16),
            Linear(self.hidden, self.bfloat16),
        )

    def start(self, summary: Float[Array, "batch hidden"]) -> Carry:
        c = self.first(summary)
        return jnp.tanh(c), c

    def scan(
        self, x: Float[Array, "steps batch hidden"], carry: Carry
    ) -> Float[Array, "steps batch hidden"]:
        return self.out(self.lstm.scan(self.norm(x), carry)[0])

    def step(
        self, x: Float[Array, "batch beam hidden"], carry: Carry
    ) -> tuple[Float[Array, "batch beam hidden"], Carry]:
        carry = self.lstm.step(self.lstm.project(self.norm(x)), carry)
        return self.out(carry[0]), carry


def softmax_over(scores: Array, seen: Array) -> Array:
    """The softmax over the last axis where `seen` is true. If it never is, the result is zero."""
    return jax.nn.softmax(jnp.where(seen, scores, IMPOSSIBLE)) * seen


class CrossAttention(nn.Module):
    """Scaled dot-product attention with several heads. With nothing present, it gives zeros."""

    hidden: int
    heads: int
    bfloat16: bool = False

    def setup(self) -> None:
        self.norm = nn.LayerNorm()
        self.query, self.key, self.value, self.out = (
            Linear(self.hidden, self.bfloat16) for _ in range(4)
        )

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
