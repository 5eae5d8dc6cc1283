"""Liu et al. (2017), MAT: translating a sequence of detected objects into a sentence.

An encoder LSTM reads the objects and then the whole image, giving h_i. The decoder starts from
its last state, and d_t = LSTM(E[w_{t-1}], d_{t-1}).

    u_i = v . tanh(W_H h_i + W_D d_t)      d'_t = sum_i softmax(u)_i h_i
    p_t = softmax(W_o W_C [d_t ; d'_t] + b)
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmcap.base.errors import MmcapError
from mmcap.config.keys import Config, MatConfig
from mmcap.models.base import Attention, Captioner, Inputs, Memory, State
from mmcap.models.layers import Linear, Recurrent, glorot


class Mat(Captioner):
    """The memory is the encoder's states and their keys. The state is the decoder's (h, c)."""

    config: MatConfig

    @staticmethod
    def declare_inputs(config: Config) -> frozenset[str]:
        assert isinstance(config.model, MatConfig)
        if config.source_model:
            raise MmcapError("MAT reads no source sentence. Remove the key source_model.")
        return frozenset({"image", "objects"} if config.model.objects else {"image"})

    @property
    def attends(self) -> bool:
        return self.config.attention

    def setup(self) -> None:
        super().setup()
        hidden, widths = self.config.hidden, dict(self.widths)
        shape = (self.vocabulary_size, hidden)
        self.embedding = self.param("embedding", nn.initializers.normal(0.1), shape)
        self.project_item = Linear(hidden)
        same_width = widths.get("objects", widths["image"]) == widths["image"]
        self.project_image = self.project_item if same_width else Linear(hidden)
        self.decoder = Recurrent(hidden)
        self.encoder = self.decoder if self.config.shared_lstm else Recurrent(hidden)
        if self.config.attention:
            self.key, self.query, self.combine = Linear(hidden), Linear(hidden), Linear(hidden)
            self.score = self.param("score", glorot, (hidden, 1))

    def _items(
        self, inputs: Inputs
    ) -> tuple[Float[Array, "items batch hidden"], Int[Array, " batch"]]:
        """The projected sequence, and where in it the whole image stands."""
        image = self.project_image(inputs["image"])[None]
        if not self.config.objects:
            return image, jnp.zeros(image.shape[1], jnp.int32)
        last = jnp.asarray(inputs["object_count"])
        items = jnp.concatenate([self.project_item(inputs["objects"]).swapaxes(0, 1), image])
        is_object = jnp.arange(len(items))[:, None] < last[None]
        return jnp.where(is_object[..., None], items, image), last

    def encode(self, inputs: Inputs) -> tuple[Memory, State]:
        items, last = self._items(inputs)
        zeros = jnp.zeros(items.shape[1:])
        h, c = self.encoder.scan(self._drop(items), (zeros, zeros))
        rows = jnp.arange(last.shape[0])
        state = (h[last, rows], c[last, rows])
        if not self.config.attention:
            return None, state
        values = h.swapaxes(0, 1)
        present = jnp.arange(len(items))[None] <= last[:, None]
        return {"values": values, "keys": self.key(values), "present": present}, state

    def _attend(
        self, memory: Memory, d: Float[Array, "batch queries hidden"]
    ) -> tuple[Float[Array, "batch queries hidden"], Float[Array, "batch queries items"]]:
        match = jnp.tanh(memory["keys"][:, None] + self.query(d)[:, :, None])
        scores = match @ self.score[:, 0]
        weights = jax.nn.softmax(scores, where=memory["present"][:, None])
        context = jnp.einsum("bqi,bih->bqh", weights, memory["values"])
        return self.combine(jnp.concatenate([d, context], axis=-1)), weights

    def states(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"]
    ) -> Float[Array, "steps batch hidden"]:
        d = self.decoder.scan(self._drop(self.embedding[tokens.T]), state)[0]
        if memory is not None:  # attention does not feed the recurrence, so all steps go at once
            d = self._attend(memory, d.swapaxes(0, 1))[0].swapaxes(0, 1)
        return self._drop(d)

    def word_table(self) -> Float[Array, "vocabulary gates"]:
        return self.decoder.project(self.embedding)

    def step(
        self, memory: Memory, state: State, token: Int[Array, "batch beam"]
    ) -> tuple[Float[Array, "batch beam hidden"], State, Attention]:
        state = self.decoder.step(self.get_variable("tables", "words")[token], state)
        hidden, weights = (state[0], None) if memory is None else self._attend(memory, state[0])
        return hidden, state, weights
