"""Liu et al. (2017), "MAT: A Multimodal Attentive Translator for Image Captioning".

Equation numbers are those of https://arxiv.org/abs/1702.05658. The LSTM (eq. 8-13) stands in
`layers.py`, and the embedding (eq. 7) and the loss (eq. 1, 2 and 19) in `base.py`.
"""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmcap.config.keys import MatConfig
from mmcap.models.base import Attention, Captioner, Inputs, Memory, State, require
from mmcap.models.layers import RnnLayer, glorot, take_steps
from mmcap.models.registry import register

Queries = Float[Array, "batch queries hidden"]  # a query for each step, or for each hypothesis


@register(MatConfig)
class Mat(Captioner):
    """An encoder LSTM reads the objects and then the whole image, and a decoder attends to them.

    Attributes:
        objects: Whether to read the objects. Without them, the whole image is the only item.
        attention: Whether to attend. Without it, words are predicted from the decoder's state.
        shared_lstm: Whether one LSTM is both the encoder and the decoder.

    >>> import jax, numpy as np
    >>> model = Mat(vocabulary_size=50, hidden=8)
    >>> batch = {
    ...     "image": np.ones((2, 16)),
    ...     "objects": np.ones((2, 3, 16)),
    ...     "object_count": np.array([3, 1]),
    ...     "tokens": np.ones((2, 5), int),
    ... }
    >>> variables = jax.jit(model.init)(jax.random.key(0), batch)
    >>> outputs = jax.jit(lambda v: model.apply(v, batch, method="outputs"))(variables)
    >>> outputs.logits.shape, outputs.attention.shape
    ((2, 5, 50), (2, 5, 4))
    """

    _: KW_ONLY
    hidden: int = 512
    objects: bool = True
    attention: bool = True
    shared_lstm: bool = False

    @property
    def reads(self) -> frozenset[str]:
        return frozenset({"image", "objects"} if self.objects else {"image"})

    @property
    def attends(self) -> bool:
        return self.attention

    def setup(self) -> None:
        super().setup()
        shape = (self.vocabulary_size, self.hidden)
        self.embedding = self.param("embedding", nn.initializers.normal(0.1), shape)
        self.project_item = self.linear()  # W_E
        self.project_image = self.linear()  # only for an image vector of another width
        self.decoder = RnnLayer(self.hidden)
        self.encoder = self.decoder if self.shared_lstm else RnnLayer(self.hidden)
        if self.attention:
            self.key = self.linear()  # W_H
            self.query = self.linear()  # W_D
            self.combine = self.linear()  # W_C
            self.score = self.param("score", glorot, (self.hidden, 1))  # V

    def _items(
        self, inputs: Inputs
    ) -> tuple[Float[Array, "items batch hidden"], Int[Array, " batch"]]:
        """Return x = W_E CNN(O) (eq. 6), and the place of the whole image, the last real item."""
        if self.objects and inputs["objects"].shape[-1] != inputs["image"].shape[-1]:
            image = self.project_image(inputs["image"])[None]
        else:
            image = self.project_item(inputs["image"])[None]
        if not self.objects:
            return image, jnp.zeros(image.shape[1], jnp.int32)
        last = inputs["object_count"]
        items = jnp.concatenate([self.project_item(inputs["objects"]).swapaxes(0, 1), image])
        is_object = jnp.arange(len(items))[:, None] < last[None]
        return jnp.where(is_object[..., None], items, image), last

    def encode(self, inputs: Inputs, train: bool) -> tuple[Memory, State]:
        """The decoder starts from the encoder's (h, c) at the last real item."""
        require(inputs, sorted(self.reads))
        items, last = self._items(inputs)
        zeros = jnp.zeros(items.shape[1:])
        h, c = self.encoder.scan(self.drop(items, train), (zeros, zeros))  # eq. 4
        state = (take_steps(h, last[None])[0], take_steps(c, last[None])[0])
        if not self.attention:
            return None, state
        states = h.swapaxes(0, 1)
        present = jnp.arange(len(items))[None] <= last[:, None]
        return {"states": states, "keys": self.key(states), "present": present}, state

    def attend(
        self, memory: Memory, d: Queries
    ) -> tuple[Queries, Float[Array, "batch queries items"]]:
        """Return the context d' of each decoder state d, and the weights a (eq. 3 and 16-18).

        The memory holds the encoder's "states" h, their "keys" W_H h, and which are "present".
        """
        keys, queries = memory["keys"][:, None], self.query(d)[:, :, None]
        u = jnp.tanh(keys + queries) @ self.score[:, 0]  # eq. 18
        a = jax.nn.softmax(u, where=memory["present"][:, None])  # eq. 17
        context = jnp.einsum("bqi,bih->bqh", a, memory["states"])  # eq. 16
        return context, a

    def readout(self, d: Queries, context: Queries) -> Queries:
        """Return what the output layer reads, from the decoder's state and its context."""
        # This is W_C [d ; d'] (eq. 14 and 15), before the output layer and the softmax.
        return self.combine(d, context)

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        d, _ = self.decoder.scan(self.drop(self.embed(tokens.T), train), state)  # eq. 5
        hidden, weights = d.swapaxes(0, 1), None
        if self.attention:  # it does not feed the recurrence, so all steps attend at once
            context, weights = self.attend(memory, hidden)
            hidden = self.readout(hidden, context)
        # Dropout's mask is laid out by step, like that of the embeddings.
        return self.drop(hidden.swapaxes(0, 1), train).swapaxes(0, 1), weights

    def word_table(self) -> Float[Array, "vocabulary gates"]:
        return self.decoder.project(jnp.asarray(self.embedding))

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        d, c = self.decoder.step(self.look_up(tokens), state)
        if not self.attention:
            return d, (d, c)
        context, _ = self.attend(memory, d)
        return self.readout(d, context), (d, c)
