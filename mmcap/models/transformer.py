"""A Transformer (Vaswani et al., 2017) that reads the same inputs as the translator.

    words:     m = sqrt(H) E[s] + P, then for each layer
               m += SelfAttention(m);  m += FeedForward(m)
    features:  m = W_v v, then  m += FeedForward(m)
    decoder:   x = sqrt(H) (E[w] + L[language]) + P, then for each layer
               x += SelfAttention(x);  x += CrossAttention(x, norm(m));  x += FeedForward(x)
    output:    p = softmax(W_o norm(x) + b)

P holds the sinusoidal encodings of the positions. Each block normalises its input, and not its
output as in the paper, and its linear maps have no biases.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mmcap.config.keys import TransformerConfig
from mmcap.kernels.cache import Entries, Origins, attend_to_cache, closed, opened
from mmcap.models.base import Attention, Inputs, Memory, State
from mmcap.models.layers import CrossAttention, FeedForward
from mmcap.models.registry import register
from mmcap.models.translator import EncoderDecoder, Items


def sinusoids(positions: Int[Array, "*shape"], hidden: int) -> Float[Array, "*shape hidden"]:
    """sin(position / 10000 ** (2i / hidden)) for each i, and then the cosines likewise."""
    rates = 10_000.0 ** (-np.arange(0, hidden, 2, dtype=np.float32) / hidden)
    angles = positions[..., None] * jnp.expand_dims(rates, range(positions.ndim))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class SelfAttention(CrossAttention):
    """Attention whose keys and values come from its own input."""

    def over(
        self, x: Float[Array, "batch steps hidden"], seen: Bool[Array, "#batch #steps steps"]
    ) -> Float[Array, "batch steps hidden"]:
        """`seen` says which steps each step may attend to."""
        return self(x, self.keys_and_values(self.norm(x)), seen)[0]

    def step(
        self,
        x: Float[Array, "batch beam hidden"],
        cache: Entries,
        origins: Origins | None,
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], Entries]:
        """Store this step's key and value, and attend to all those that are stored."""
        y, width = self.norm(x), self.hidden // self.heads
        queries = self.query(y).reshape(*x.shape[:2], self.heads, width) / width**0.5
        new = jnp.concatenate([self.key(y), self.value(y)], axis=2)
        mixed, cache = attend_to_cache(cache, origins, position, queries, new)
        return self.out(mixed.reshape(x.shape)), cache


@register(TransformerConfig)
class Transformer(EncoderDecoder):
    """An encoder-decoder Transformer. It has the fields, inputs and tasks of `Translator`.

    Attributes:
        feed_forward: The inner width of the feed-forward blocks. None is twice `hidden`.

    >>> import jax, numpy as np
    >>> model = Transformer(vocabulary_size=50, hidden=8, layers=1)
    >>> batch = {"source": np.array([[7, 9, 2]]), "tokens": np.array([[1, 5]])}
    >>> logits, variables = jax.jit(model.init_with_output)(jax.random.key(0), batch)
    >>> logits.shape
    (1, 2, 50)
    """

    _: KW_ONLY
    layers: int = 4
    feed_forward: int | None = None

    @property
    def cache_width(self) -> int:
        return 2 * self.layers * self.hidden

    def setup(self) -> None:
        super().setup()
        hidden, heads, layers = self.hidden, self.heads, range(self.layers)
        self.encoder_attention = [SelfAttention(hidden, heads) for _ in layers]
        self.encoder_feed_forward = [FeedForward(self.feed_forward) for _ in layers]
        self.decoder_attention = [SelfAttention(hidden, heads) for _ in layers]
        self.decoder_feed_forward = [FeedForward(self.feed_forward) for _ in layers]

    def _placed(self, tokens: Int[Array, "batch steps"]) -> Float[Array, "batch steps hidden"]:
        return self._scaled(tokens) + sinusoids(jnp.arange(tokens.shape[1])[None], self.hidden)

    def _words(self, source: Int[Array, "batch items"], train: bool) -> Items:
        x, present = self.drop(self._placed(source), train), source != self.special.pad
        for depth in range(self.layers):
            x += self.drop(self.encoder_attention[depth].over(x, present[:, None]), train)
            x += self.drop(self.encoder_feed_forward[depth](x), train)
        return self.words_norm(x), present

    def encode(self, inputs: Inputs, train: bool) -> tuple[Memory, State]:
        """The memory holds each layer's keys and values. Only a search has a state."""
        return self._memory(inputs, *self._items(inputs, train)), None

    def _rest_of_layer(
        self, depth: int, x: Array, memory: Memory, train: bool
    ) -> tuple[Array, Array]:
        """What follows a layer's self-attention, and the weights of its cross-attention."""
        present = memory["present"][:, None]
        context, weights = self.attention[depth](x, memory["layers"][depth], present)
        x += self.drop(context, train)
        return x + self.drop(self.decoder_feed_forward[depth](x), train), weights

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        """The attention weights are the mean over the heads of the last cross-attention."""
        x = self.drop(self._placed(tokens) + memory["language"][:, None], train)
        not_later = jnp.tri(tokens.shape[1], dtype=bool)[None]
        for depth in range(self.layers):
            x += self.drop(self.decoder_attention[depth].over(x, not_later), train)
            x, weights = self._rest_of_layer(depth, x, memory, train)
        return self.output_norm(x), weights

    def start_search(self, memory: Memory, state: State, max_length: int) -> tuple[Memory, State]:
        """The state is each layer's cache of keys and values."""
        shape = (memory["present"].shape[0], max_length, 2 * self.hidden)
        return memory, [jnp.zeros(shape) for _ in range(self.layers)]

    @property
    def _steps_in_place(self) -> bool:
        return type(self).step is Transformer.step  # a subclass's step may expect the plain state

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        caches, origins = opened(state, position)
        x = self._scaled(tokens) + (sinusoids(position, self.hidden) + memory["language"])[:, None]
        for depth, attention in enumerate(self.decoder_attention):
            change, caches[depth] = attention.step(x, caches[depth], origins, position)
            x, _ = self._rest_of_layer(depth, x + change, memory, False)
        return self.output_norm(x), closed(caches, origins)
