"""Elliott, Frank and Hasler (2015), "Multilingual Image Description with Neural Sequence Models".

Equation numbers are those of https://arxiv.org/abs/1510.04709. Eq. 1 (the embedding) and eq. 3
(the output layer) are the same in every model, and stand in `base.py`.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmcap.config.keys import ElliottConfig
from mmcap.models.base import Attention, Captioner, Inputs, Memory, State, batch_size, require
from mmcap.models.layers import RnnLayer, glorot
from mmcap.models.registry import register


@register(ElliottConfig)
class Elliott(Captioner):
    """An LSTM language model whose first input carries the image and the source sentence.

    Attributes:
        image: The image vector v enters at the "first" step, at "every" step, or at "none".
        source_vector: Whether to read s, the last state of a frozen source-language model.
        cell: "lstm" or "gru".
        layers: The number of recurrent layers, with dropout between them.

    >>> import jax, numpy as np
    >>> model = Elliott(vocabulary_size=50, hidden=8)
    >>> batch = {"image": np.ones((2, 16)), "tokens": np.ones((2, 5), int)}
    >>> logits, variables = jax.jit(model.init_with_output)(jax.random.key(0), batch)
    >>> logits.shape
    (2, 5, 50)
    """

    _: KW_ONLY
    image: str = "first"
    source_vector: bool = False
    cell: str = "lstm"
    layers: int = 1

    @property
    def reads(self) -> frozenset[str]:
        reads = {"image": self.image != "none", "source_vector": self.source_vector}
        return frozenset(name for name, read in reads.items() if read)

    def setup(self) -> None:
        super().setup()
        self.embedding = self.param("embedding", glorot, (self.vocabulary_size, self.hidden))
        self.project_image = self.linear()
        self.project_source_vector = self.linear()
        self.rnn = [
            RnnLayer(self.hidden, self.cell, name=f"layers_{depth}") for depth in range(self.layers)
        ]
        shape = (self.layers, 2 if self.cell == "lstm" else 1, self.hidden)
        self.initial_state = self.param("initial_state", nn.initializers.zeros, shape)

    def encode(self, inputs: Inputs, train: bool) -> tuple[Memory, State]:
        """The memory holds what is added to the first input, and what is added to every input.

        The first input is e_0 + W_v v (eq. 4), e_0 + W_s s (eq. 5), or e_0 + W_v v + W_s s (eq. 6).
        """
        require(inputs, sorted(self.reads))
        shape = (batch_size(inputs), self.hidden)
        first, every = jnp.zeros(shape), None
        if self.image == "first":
            first += self.drop(self.project_image(inputs["image"]), train)
        if self.image == "every":
            every = self.project_image(inputs["image"])
        if self.source_vector:
            first += self.drop(self.project_source_vector(inputs["source_vector"]), train)
        learned = [
            tuple(jnp.broadcast_to(part, shape) for part in carry) for carry in self.initial_state
        ]
        return {"first": first, "every": every}, learned

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        x = self.drop(self.embed(tokens.T), train)
        x = x.at[0].add(memory["first"])
        if memory["every"] is not None:
            x += self.drop(jnp.broadcast_to(memory["every"], x.shape), train)
        for depth, (layer, carry) in enumerate(zip(self.rnn, state, strict=True)):
            if depth > 0:
                x = self.drop(x, train)
            x, *_ = layer.scan(x, carry)  # eq. 2: h_i = LSTM(x_i, h_{i-1})
        return x.swapaxes(0, 1), None

    # A search works on the gates, so that it multiplies no input by the first layer's weights.

    def word_table(self) -> Float[Array, "vocabulary gates"]:
        return self.rnn[0].project(jnp.asarray(self.embedding))

    def start_search(self, memory: Memory, state: State, max_length: int) -> tuple[Memory, State]:
        to_gates = self.rnn[0].input_kernel
        every = None if memory["every"] is None else memory["every"] @ to_gates
        return every, {"carries": state, "first": memory["first"] @ to_gates}

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        gates = self.look_up(tokens)
        if "first" in state:  # the state that this step returns lacks it
            gates += state["first"]
        if memory is not None:
            gates += memory[:, None]
        carries = []
        for depth, (layer, carry) in enumerate(zip(self.rnn, state["carries"], strict=True)):
            carries.append(layer.step(gates, carry))
            h = carries[-1][0]
            if depth + 1 < self.layers:
                gates = self.rnn[depth + 1].project(h)
        return h, {"carries": carries}
