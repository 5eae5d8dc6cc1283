"""What every model offers to training and to search."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmcap.config.keys import Config
from mmcap.kernels.loss import smoothing_term, token_losses
from mmcap.kernels.matmul import IMPOSSIBLE, WORD_BLOCK
from mmcap.models.layers import dropout, glorot

Inputs = Mapping[str, Any]
Params = Any
Memory = Any  # arrays with a row for each image
State = Any  # arrays with a row for each image, and in search a column for each hypothesis
Attention = Float[Array, "batch beam items"] | None

# Parameters with a row for each token, or for each target language.
BY_TOKEN, BY_LANGUAGE = ("embedding", "output_kernel", "output_bias"), "languages"

_BIAS_ROWS = 8  # the bias and zeros, so that rows stay aligned


class Captioner(nn.Module):
    """A conditional language model. Dropout is on exactly when a "dropout" key is given.

    A model that reads both source words and features must work when a batch lacks either.
    """

    config: Any
    vocabulary_size: int
    widths: tuple[tuple[str, int], ...]
    compile_cost: ClassVar[int] = 1  # of a training shape, against that of one LSTM's

    @staticmethod
    def declare_inputs(config: Config) -> frozenset[str]:
        raise NotImplementedError

    @property
    def attends(self) -> bool:
        """Whether `step` gives attention weights."""
        return False

    def encode(self, inputs: Inputs) -> tuple[Memory, State]:
        """Read the conditioning inputs."""
        raise NotImplementedError

    def states(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"]
    ) -> Float[Array, "steps batch hidden"]:
        """What the output layer reads after each of the given tokens. Steps come first."""
        raise NotImplementedError

    def word_table(self) -> Float[Array, "vocabulary gates"] | None:
        """E W_x + b for every word, so that `step` looks up what `states` multiplies."""
        raise NotImplementedError

    def step(
        self, memory: Memory, state: State, token: Int[Array, "batch beam"]
    ) -> tuple[Float[Array, "batch beam hidden"], State, Attention]:
        """Advance every hypothesis by a token. Needs the variables of `for_search`."""
        raise NotImplementedError

    def setup(self) -> None:
        shape = (self.vocabulary_size, self.config.hidden)
        if not self.config.tied:
            self.output_kernel = self.param("output_kernel", glorot, shape)
        self.output_bias = self.param("output_bias", nn.initializers.zeros, shape[:1])

    @nn.nowrap
    def _output_kernel(self, params: Params) -> Float[Array, "vocabulary hidden"]:
        return params["embedding" if self.config.tied else "output_kernel"]

    def _drop(self, x: Array) -> Array:
        return dropout(self, x, self.config.dropout)

    def logits(self, hidden: Float[Array, "batch beam hidden"]) -> Float[Array, "batch beam words"]:
        """Padded to whole blocks. The bias is a row of the matrix, which spares a pass."""
        ones = jnp.ones((*hidden.shape[:2], _BIAS_ROWS))
        return jnp.concatenate([hidden, ones], axis=2) @ self.get_variable("tables", "output")

    def read(self, batch: Inputs) -> Float[Array, "steps batch hidden"]:
        return self.states(*self.encode(batch), batch["tokens"])

    def __call__(self, batch: Inputs, smoothing: float = 0.0) -> Float[Array, "batch steps"]:
        """Each target's cross-entropy, with the share `smoothing` of it spread over all tokens."""
        hidden = self.read(batch)
        flat, targets = hidden.reshape(-1, hidden.shape[-1]), batch["targets"].T.ravel()
        output = (flat, self._output_kernel(self.variables["params"]), self.output_bias, targets)
        losses = token_losses(*output)
        if smoothing:
            losses += smoothing * smoothing_term(*output)
        return losses.reshape(hidden.shape[:2]).T

    @nn.nowrap
    def for_search(self, params: Params) -> dict[str, Any]:
        """The variables of `step` and `logits`: the parameters, and tables derived from them."""
        words = self.apply({"params": params}, method="word_table")
        spare = (0, -self.vocabulary_size % WORD_BLOCK)
        kernel = jnp.pad(self._output_kernel(params).T, ((0, _BIAS_ROWS), spare))
        bias = jnp.pad(params["output_bias"], spare, constant_values=IMPOSSIBLE)
        output = kernel.at[-_BIAS_ROWS].set(bias)
        return {"params": params, "tables": {"words": words, "output": output}}

    @nn.nowrap
    def initial_params(self, key: jax.Array) -> Params:
        widths = dict(self.widths)
        batch = {name: jnp.zeros((1, width)) for name, width in widths.items()}
        if "objects" in widths:
            batch |= {"objects": batch["objects"][None], "object_count": jnp.ones(1, jnp.int32)}
        tokens = jnp.zeros((1, 1), jnp.int32)
        batch |= {k: x for k, x in (("source", tokens), ("language", tokens[0])) if k in widths}
        return self.init({"params": key}, batch | {"tokens": tokens, "targets": tokens})["params"]
