"""Elliott, Frank and Hasler (2015): a language model conditioned through its first input.

    x_0 = drop(E[BOS]) + drop(W_v v) + drop(W_s s)        x_t = drop(E[w_t])
    h_t = LSTM(x_t, h_{t-1})                               p_t = softmax(W_o h_t + b)

v is the image vector and s the last hidden state of a frozen source-language model.
"""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmcap.config.keys import Config, ElliottConfig
from mmcap.models.base import Attention, Captioner, Inputs, Memory, State
from mmcap.models.layers import Linear, Recurrent, glorot


class Elliott(Captioner):
    """The memory is W_v v if every step reads it. The state holds what only the next step adds."""

    config: ElliottConfig

    @staticmethod
    def declare_inputs(config: Config) -> frozenset[str]:
        assert isinstance(config.model, ElliottConfig)
        reads = {"image": config.model.image != "none", "source_vector": config.source_model}
        return frozenset(name for name, read in reads.items() if read)

    def setup(self) -> None:
        super().setup()
        hidden, depth = self.config.hidden, self.config.layers
        self.embedding = self.param("embedding", glorot, (self.vocabulary_size, hidden))
        self.project = {name: Linear(hidden) for name, _ in self.widths}
        self.layers = [Recurrent(hidden, self.config.cell) for _ in range(depth)]
        shape = (depth, self.layers[0].carried, hidden)
        self.initial_state = self.param("initial_state", nn.initializers.zeros, shape)

    def encode(self, inputs: Inputs) -> tuple[Memory, State]:
        shape = (inputs["tokens"].shape[0], self.config.hidden)
        vectors = {name: layer(inputs[name]) for name, layer in self.project.items()}
        image = vectors.pop("image") if self.config.image == "every" else None
        first = sum(map(self._drop, vectors.values()), jnp.zeros(shape))
        carries = [
            tuple(jnp.broadcast_to(part, shape) for part in carry) for carry in self.initial_state
        ]
        # `states` reads the first input and `step` its gates; XLA removes the one not in use.
        to_gates = self.layers[0].input_kernel
        memory = None if image is None else {"input": image, "gates": image @ to_gates}
        return memory, {"carries": carries, "input": first, "gates": first @ to_gates}

    def states(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"]
    ) -> Float[Array, "steps batch hidden"]:
        x = self._drop(self.embedding[tokens.T]).at[0].add(state["input"])
        if memory is not None:
            x += self._drop(jnp.broadcast_to(memory["input"], x.shape))
        for depth, (layer, carry) in enumerate(zip(self.layers, state["carries"], strict=True)):
            x = layer.scan(self._drop(x) if depth else x, carry)[0]
        return x

    def word_table(self) -> Float[Array, "vocabulary gates"]:
        return self.layers[0].project(self.embedding)

    def step(
        self, memory: Memory, state: State, token: Int[Array, "batch beam"]
    ) -> tuple[Float[Array, "batch beam hidden"], State, Attention]:
        gates: Array = self.get_variable("tables", "words")[token]
        if "gates" in state:
            gates += state["gates"]
        if memory is not None:
            gates += memory["gates"][:, None]
        carries = [self.layers[0].step(gates, state["carries"][0])]
        for layer, carry in zip(self.layers[1:], state["carries"][1:], strict=True):
            carries.append(layer.step(layer.project(carries[-1][0]), carry))
        return carries[-1][0], {"carries": carries}, None
