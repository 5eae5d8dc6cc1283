"""What every model offers to training and to search."""

from dataclasses import KW_ONLY, fields
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors
from flax import linen as nn
from jaxtyping import Array, Float, Int
from pydantic import PositiveInt

from mmcap.base.errors import MmcapError
from mmcap.base.schema import validate, validate_field
from mmcap.config.models import ModelConfig, Share
from mmcap.kernels.dropout import dropout
from mmcap.kernels.loss import smoothing_term, token_losses
from mmcap.kernels.sharding import explicit_sharding, is_partitioned, with_automatic_sharding
from mmcap.kernels.top_k import IMPOSSIBLE, WORD_BLOCK
from mmcap.models.inputs import Inputs, as_arrays, require
from mmcap.models.layers import Linear, glorot

Params = Any
Memory = Any  # arrays with a row for each image, which do not change while a caption is written
State = Any  # arrays with a row for each image and, in a search, a column for each hypothesis
Attention = Float[Array, "batch steps items"] | None

# The parameters that have a row for each token, and the one with a row for each target language.
BY_TOKEN, BY_LANGUAGE = ("embedding", "output_kernel", "output_bias"), "languages"

_UNFIT = (
    errors.ApplyScopeInvalidVariablesStructureError,
    errors.ScopeCollectionNotFound,
    errors.ScopeParamNotFoundError,
    errors.ScopeParamShapeError,
)
_BIAS_COLUMNS = 8  # the bias and columns of zeros, which keep the output table aligned in memory


class Outputs(NamedTuple):
    """The results of one teacher-forced pass. Under `jit`, those that are not used cost nothing.

    Attributes:
        hidden: What the output layer reads, of shape (batch, steps, hidden).
        logits: Of shape (batch, steps, vocabulary_size).
        losses: Each target's cross-entropy, of shape (batch, steps), or None without "targets".
        attention: Weights of shape (batch, steps, items), or None for a model without attention.
    """

    hidden: Array
    logits: Array
    losses: Array | None
    attention: Array | None


class Captioner(nn.Module):
    """The base of all models: a language model that is conditioned on an image or a sentence.

    A subclass sets `self.embedding` in `setup`, and defines `reads`, `encode`, `teacher_force`
    and `step`.

    Attributes:
        vocabulary_size: The number of tokens, `len(vocabulary)`.
        hidden: The width of the states and the embeddings.
        dropout: The share of units that are dropped when `train` is true.
        tied: Whether the output layer uses the embedding matrix.
        bfloat16: Whether the large matmuls round their operands. Parameters stay float32.
    """

    vocabulary_size: int
    _: KW_ONLY
    hidden: int = 256
    dropout: float = 0.5
    tied: bool = False
    bfloat16: bool = False

    config_class: ClassVar[type[ModelConfig]] = ModelConfig  # set by `register`
    compile_cost: ClassVar[int] = 1  # the time to compile a training shape, relative to one LSTM

    def __post_init__(self) -> None:
        validate_field(PositiveInt, self.vocabulary_size, "vocabulary_size")
        names = [one.name for one in fields(self.config_class) if one.name != "kind"]
        checked = validate(
            self.config_class, {name: getattr(self, name) for name in names}, type(self).__name__
        )
        for name in names:
            object.__setattr__(self, name, getattr(checked, name))
        super().__post_init__()

    def setup(self) -> None:
        shape = (self.vocabulary_size, self.hidden)
        if not self.tied:
            self.output_kernel = self.param("output_kernel", glorot, shape)
        self.output_bias = self.param("output_bias", nn.initializers.zeros, shape[:1])

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """Flax's `apply`, with one error for parameters that are not this model's."""
        try:
            return super().apply(variables, *args, **kwargs)
        except errors.InvalidRngError as error:
            raise MmcapError('train=True needs a key. Pass rngs={"dropout": key}.') from error
        except _UNFIT as error:
            raise MmcapError(
                f"these parameters do not fit this {type(self).__name__} and its inputs. Pass "
                f'{{"params": params}}, from `init` on a batch with the same keys and widths. '
                f"{error}"
            ) from error

    # What users call.

    def __call__(self, batch: Any, train: bool = False) -> Float[Array, "batch steps vocabulary"]:
        """Return the logits of the token that follows each of `batch["tokens"]`.

        With `train`, dropout is on, and `apply` needs `rngs={"dropout": key}`.
        """
        return self._pass(batch, train, 0.0, ("logits",))["logits"]

    def token_losses(
        self, batch: Any, train: bool = False, label_smoothing: float = 0.0
    ) -> Float[Array, "batch steps"]:
        """Return the cross-entropy of each of `batch["targets"]`. Multiply it by the "weights".

        This fuses the output layer with the loss, so its gradient is faster and needs less memory
        than one through the logits. `label_smoothing` is the share of each target's probability
        that is spread over the whole vocabulary.
        """
        return self._pass(batch, train, label_smoothing, ("losses",))["losses"]

    def outputs(self, batch: Any, train: bool = False, label_smoothing: float = 0.0) -> Outputs:
        """Return the states, logits, fused losses and attention weights of one pass."""
        wanted = ("logits", "losses") if "targets" in as_arrays(batch) else ("logits",)
        found = self._pass(batch, train, label_smoothing, wanted)
        return Outputs(found["hidden"], found["logits"], found.get("losses"), found["attention"])

    # What a subclass defines.

    @property
    def reads(self) -> frozenset[str]:
        """Its inputs, out of "image", "objects", "source", "source_vector" and "language".

        A model that reads both "source" and features must also work when a batch lacks either.
        """
        raise NotImplementedError

    @property
    def attends(self) -> bool:
        """Whether `teacher_force` returns attention weights."""
        return False

    @property
    def cache_width(self) -> int:
        """The numbers that a search's state holds for each token. Commands size batches by it."""
        return 0

    def encode(self, inputs: Inputs, train: bool) -> tuple[Memory, State]:
        """Read the image or the source sentence. Return a memory and the decoder's first state."""
        raise NotImplementedError

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        """Read all the tokens. Return the output layer's input after each, and any attention."""
        raise NotImplementedError

    def start_search(self, memory: Memory, state: State, max_length: int) -> tuple[Memory, State]:
        """Turn the result of `encode` into what `step` reads, for instance by adding a cache."""
        return memory, state

    def _for_own_search(self, state: State) -> State:
        """The result of `start_search`, in a form that only mmcap's searches can reorder."""
        return state

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        """Read one token of every hypothesis. Return the output layer's input and the next state.

        `position` counts from 0, at BOS. Rows can be at different positions.
        """
        raise NotImplementedError

    def word_table(self) -> Array | None:
        """Any vector for each token that `step` needs. It is computed once, for `look_up`."""
        return None

    # What a subclass can use.

    @nn.nowrap
    def linear(self, width: int | None = None) -> Linear:
        """A linear map without a bias, by default to the width `hidden`."""
        return Linear(width or self.hidden, self.bfloat16)

    def drop(self, x: Array, train: bool) -> Array:
        """Apply dropout if `train` is true."""
        if not train or self.dropout == 0:
            return x
        return dropout(self.make_rng("dropout"), x, self.dropout)

    def embed(self, tokens: Array) -> Array:
        """Look up the embeddings (Elliott et al., eq. 1; MAT, eq. 7). A bad id gives NaN."""
        return jnp.take(self.embedding, tokens, axis=0)

    def look_up(self, tokens: Array) -> Array:
        """The rows of `word_table` for these tokens."""
        return self.get_variable("tables", "words")[tokens]

    # The teacher-forced pass and the output layer.

    def _compute(
        self, batch: Inputs, train: bool, label_smoothing: float, wanted: tuple[str, ...]
    ) -> dict[str, Any]:
        memory, state = self.encode(batch, train)
        hidden, attention = self.teacher_force(memory, state, batch["tokens"], train)
        found = {"hidden": hidden, "attention": attention}
        if "logits" in wanted:
            found["logits"] = self._logits(hidden)
        if "losses" in wanted:
            found["losses"] = self._losses(hidden, batch["targets"], label_smoothing)
        return found

    def _pass(
        self, batch: Any, train: bool, label_smoothing: float, wanted: tuple[str, ...]
    ) -> dict[str, Any]:
        """Check the arguments, and `_compute` under any kind of sharding."""
        batch = as_arrays(batch)
        require(batch, ["tokens", "targets"] if "losses" in wanted else ["tokens"])
        train = validate_field(bool, train, "train")
        label_smoothing = validate_field(Share, label_smoothing, "label_smoothing")
        if explicit_sharding(self.variables, batch) is None:
            return self._compute(batch, train, label_smoothing, wanted)
        if self.is_initializing():  # the parameters depend only on the shapes
            unsharded = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), batch)
            self._compute(as_arrays(unsharded), False, 0.0, ())

        def compute(shared: Any, batch: Inputs) -> Any:
            variables, rngs = shared
            arguments = (batch, train, label_smoothing, wanted)
            return self.clone().apply(variables, *arguments, rngs=rngs, method="_compute")

        rngs = {"dropout": self.make_rng("dropout")} if train else {}
        return with_automatic_sharding(compute, (self.variables, rngs), batch)

    def _output_kernel(self) -> Float[Array, "vocabulary hidden"]:
        return jnp.asarray(self.embedding if self.tied else self.output_kernel)

    def _logits(self, hidden: Array) -> Array:
        """W_o h + b, whose softmax is the next word's distribution (Elliott et al., eq. 3)."""
        return hidden @ self._output_kernel().T + self.output_bias[None, None]

    def _losses(self, hidden: Array, targets: Array, label_smoothing: float) -> Array:
        """-log p(target) for each step (the terms of MAT's eq. 1, 2 and 19)."""
        # The recurrences put the steps first, so in that order nothing moves.
        order = (0, 1) if is_partitioned(hidden) else (1, 0)
        hidden, targets = hidden.transpose(*order, 2), targets.transpose(order).ravel()
        rows = hidden.reshape(-1, self.hidden)
        kernel, bias = self._output_kernel(), jnp.asarray(self.output_bias)
        losses = token_losses(rows, kernel, bias, targets, self.bfloat16)
        if label_smoothing:
            losses += label_smoothing * smoothing_term(rows, kernel, bias, targets)
        return losses.reshape(hidden.shape[:2]).transpose(order)

    def search_tables(self) -> dict[str, Array | None]:
        """The collection "tables": `word_table`, and the output layer padded to whole blocks."""
        spare = (0, -self.vocabulary_size % WORD_BLOCK)
        kernel = jnp.pad(self._output_kernel(), (spare, (0, _BIAS_COLUMNS)))
        bias = jnp.pad(self.output_bias, spare, constant_values=IMPOSSIBLE)
        return {"words": self.word_table(), "output": kernel.at[:, -_BIAS_COLUMNS].set(bias)}

    def search_logits(self, hidden: Float[Array, "batch beam hidden"]) -> Array:
        """The logits by the output table. It holds the bias too, which saves a pass over them."""
        ones = jnp.ones((*hidden.shape[:2], _BIAS_COLUMNS))
        table: Array = self.get_variable("tables", "output")
        return jnp.einsum("bkh,wh->bkw", jnp.concatenate([hidden, ones], axis=2), table)


def shortlisted(tables: dict[str, Any], words: int) -> dict[str, Any]:
    """The `search_tables` of an output layer that has only its first so many tokens."""
    return tables | {"output": tables["output"][:words]}
