"""What every model offers to training and to search, and how one is built."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, fields
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors
from flax import linen as nn
from jaxtyping import Array, Float, Int
from pydantic import PositiveInt

from mmcap.config.keys import Config, ModelConfig, Share
from mmcap.data.batches import ARRAYS, OBJECT_DETAILS
from mmcap.io.errors import MmcapError, some
from mmcap.io.validation import validate, validate_field
from mmcap.kernels.loss import smoothing_term, token_losses
from mmcap.kernels.matmul import in_bfloat16, is_partitioned, times_table
from mmcap.kernels.top_k import IMPOSSIBLE, WORD_BLOCK
from mmcap.models.layers import Linear, dropout, glorot
from mmcap.text.vocabulary import SpecialTokens

Inputs = Mapping[str, Any]
Params = Any
Memory = Any  # arrays with a row for each image, which do not change while a caption is written
State = Any  # arrays with a row for each image and, in a search, a column for each hypothesis
Attention = Float[Array, "batch steps items"] | None


MODULES: dict[str, type["Captioner"]] = {}  # by `model.kind`, as `register` enters them
OBJECT_INPUTS = OBJECT_DETAILS | {"objects"}

_ADVICE = {
    "image": "Prepare the data set with --features, or turn off the model's `image`.",
    "objects": "Prepare the data set with --objects, or pass objects=False to the model.",
    "source": "Open the data set with a `source` language.",
    "tokens": "Take it from `Dataset.batches`. What `Dataset.inputs` yields is for decoding.",
}
_UNFIT = (
    errors.ApplyScopeInvalidVariablesStructureError,
    errors.ScopeCollectionNotFound,
    errors.ScopeParamNotFoundError,
    errors.ScopeParamShapeError,
)
_BIAS_COLUMNS = 8  # the bias and columns of zeros, which keep the output table aligned in memory


def as_arrays(batch: Any) -> dict[str, Any]:
    """Check the shapes of the documented arrays, and convert them. Other keys pass as they are."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch must be a dict of arrays, not {reprlib.repr(batch)}.")
    arrays = {name: jnp.asarray(x) for name, x in batch.items() if name in ARRAYS}
    if not arrays:
        raise MmcapError(f"the batch has none of the keys {some(ARRAYS, 20)}.")
    rows = next(iter(arrays.values())).shape[:1]
    for name, array in arrays.items():
        dtype, axes = ARRAYS[name]
        if array.ndim != len(axes) or array.shape[:1] != rows:
            raise MmcapError(
                f"the batch's {name!r} has the shape {array.shape}. It must have the axes "
                f"({', '.join(axes)}), and all arrays must have the same number of rows."
            )
        if jnp.issubdtype(dtype, jnp.integer) and not jnp.issubdtype(array.dtype, jnp.integer):
            raise MmcapError(f"the batch's {name!r} must hold integers, not {array.dtype}.")
        arrays[name] = array.astype(dtype)
    return {**batch, **arrays}


def require(batch: Inputs, names: Iterable[str]) -> None:
    """Refuse a batch that lacks one of these arrays."""
    for name in names:
        if name not in batch:
            advice = _ADVICE.get(name, "")
            raise MmcapError(f"this model needs {name!r}, which the batch lacks. {advice}".strip())
        if name in OBJECT_INPUTS:
            require(batch, ["object_count"])


def batch_size(batch: Mapping[str, Array]) -> Any:
    return next(x.shape[0] for name, x in batch.items() if name in ARRAYS)


def explicit_sharding(shared: Any, batch: Any) -> jax.NamedSharding | None:
    """The sharding of the batch's rows, if any of these arrays lies on an explicit mesh.

    There, JAX wants every gather and many reshapes to name the sharding of their result. The
    models and searches leave that to the compiler, as they do under any other mesh.
    """

    def shardings(tree: Any) -> list[Any]:
        found = [jax.typeof(x).sharding for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
        return [one for one in found if one.mesh.explicit_axes]

    for one in shardings(batch):
        return jax.NamedSharding(one.mesh, jax.P(*one.spec[:1]))
    for one in shardings(shared):
        return jax.NamedSharding(one.mesh, jax.P())
    return None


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

    A subclass defines `setup`, `reads`, `encode`, `teacher_force` and `step`. `setup` calls
    `super().setup()` and then creates any Flax layers. Every parameter must be used by `encode` or
    `teacher_force`, and no other collection of variables is allowed. The only random stream is
    "dropout". A model that is `tied` or calls `embed` needs `self.embedding`, an `nn.Embed` or a
    matrix. The class attribute `frozen` may name top-level parameters that training never changes.

    The sizes of the axes batch, objects, words and steps vary, and in an export they are symbols.
    So write `x.shape[0]` and never `len(x)`. No row's result may depend on another row.

    Attributes:
        vocabulary_size: The number of tokens, `len(vocabulary)`.
        hidden: The width of the states and the embeddings.
        dropout: The share of units that are dropped when `train` is true.
        tied: Whether the output layer uses the matrix of `self.embedding`.
        special: The ids `pad`, `bos`, `eos` and `unk`, from `vocabulary.special`.
        bfloat16: Whether the large matmuls round their operands. Parameters stay float32.
    """

    vocabulary_size: int
    _: KW_ONLY
    hidden: int = 256
    dropout: float = 0.5
    tied: bool = False
    special: SpecialTokens = SpecialTokens()
    bfloat16: bool = False

    config_class: ClassVar[type[ModelConfig]] = ModelConfig  # set by `register`
    compile_cost: ClassVar[int] = 1  # the time to compile a training shape, relative to one LSTM
    frozen: ClassVar[tuple[str, ...]] = ()  # the top-level parameters that training never changes
    joins_captions: ClassVar[bool] = False  # whether a row may hold several captions of its image

    def __init_subclass__(cls, **options: Any) -> None:
        if "token_losses" in vars(cls):
            raise MmcapError(
                f"{cls.__name__} overrides `token_losses`, which would change its perplexity and "
                'log-probabilities. Add a loss with self.sow("losses", name, value).'
            )
        super().__init_subclass__(**options)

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
    def init_with_output(self, *args: Any, **kwargs: Any) -> Any:
        """Flax's own, which `init` calls. The variables that it returns hold no sown losses."""
        output, variables = super().init_with_output(*args, **kwargs)
        if others := sorted(variables.keys() - {"params", "losses", "intermediates"}):
            raise MmcapError(
                f"{type(self).__name__} has variables in {some(others)}, but mmcap supports only "
                'the collection "params". In place of nn.BatchNorm, use nn.LayerNorm.'
            )
        return output, {name: own for name, own in variables.items() if name != "losses"}

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """Flax's `apply`, with one error for parameters that are not this model's."""
        try:
            with in_bfloat16(self.bfloat16 or in_bfloat16.value):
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

        With "objects", it may read "object_boxes", "object_labels" and "object_scores" too. A
        model that reads both "source" and features must also work when a batch lacks either.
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
        """Read the image or the source sentence. Return a memory and the decoder's first state.

        The memory stays the same while a caption is written, and the state changes. Each is a
        pytree of arrays with the batch as their first axis. The memory may be None, and so may the
        state if `start_search` makes one.

        `inputs` has what `reads` names, with the keys and shapes of `data.Batch`. An image may have
        no objects. A model that declares the field `language_count: int = 1` is told how many
        languages it writes, and one with `source_vector: bool = False` whether it has a source
        model. Under `data.drop_source`, some rows' sources are all padding. Under
        `data.drop_image`, the model must ignore a row's features where "image_mask" is false.
        """
        raise NotImplementedError

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        """Read all the tokens. Return the output layer's input after each, and any attention.

        A row of `tokens` has BOS and the caption, and then EOS and padding if it is short. No step
        may depend on later tokens.

        The attention is None unless `attends` is true. Average several heads. Its last axis has a
        row's own objects, directly after them the whole image, and then padding, as in [object,
        image, padding, padding]. That is one place if the model reads no objects, and none without
        features. A place for each column of "source" follows. Padding must have no weight, and nor
        must the image if the model does not read it. A row with nothing to attend to has zeros.
        """
        raise NotImplementedError

    @nn.nowrap
    def for_training(self) -> "Captioner":
        """The module that the trainer's steps run, with the same parameters."""
        return self

    def start_search(self, memory: Memory, state: State, max_length: int) -> tuple[Memory, State]:
        """Turn the result of `encode` into what `step` reads, for instance by adding a cache.

        A cache starts as `jnp.zeros((batch, max_length, width))`, and `step` writes to it with
        `cache.at[jnp.arange(tokens.shape[0]), :, position].set(new)`. Set `cache_width` too.
        """
        return memory, state

    @property
    def _steps_in_place(self) -> bool:
        """Whether `step` also takes its caches `in_place`, as mmcap's searches can keep them."""
        return False

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        """Read one token of every hypothesis. Return the output layer's input and the next state.

        It must agree with `teacher_force` without dropout. Each array of the state has a second
        axis here, for the hypotheses, and the memory has none. A beam search starts with one
        hypothesis, and then copies and reorders them. From the second step on, the state must keep
        its structure, shapes and types.

        `position` counts from 0, at BOS. A search may pass only some rows, in any order and at
        different positions, so take sizes from `tokens.shape`.
        """
        raise NotImplementedError

    def word_table(self) -> Array | None:
        """Any vector for each token that `step` needs. It is computed once, for `look_up`."""
        return None

    # What a subclass can use.

    @nn.nowrap
    def linear(self, width: int | None = None) -> Linear:
        """A linear map without a bias, by default to the width `hidden`."""
        return Linear(width or self.hidden)

    def drop(self, x: Array, train: bool) -> Array:
        """Apply dropout if `train` is true."""
        if not train or self.dropout == 0:
            return x
        return dropout(self.make_rng("dropout"), x, self.dropout)

    def embed(self, tokens: Array) -> Array:
        """Look up the embeddings (Elliott et al., eq. 1; MAT, eq. 7). A bad id gives NaN."""
        return jnp.take(self._embedding_matrix(), tokens, axis=0)

    def _embedding_matrix(self) -> Float[Array, "vocabulary hidden"]:
        embedding = getattr(self, "embedding", None)
        if embedding is None:
            raise MmcapError(
                "`embed` and tied=True need `self.embedding`, an nn.Embed or a matrix."
            )
        return jnp.asarray(embedding.embedding if isinstance(embedding, nn.Embed) else embedding)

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
        if (rows := explicit_sharding(self.variables, batch)) is None:
            return self._compute(batch, train, label_smoothing, wanted)
        if self.is_initializing():  # the parameters depend only on the shapes
            unsharded = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), batch)
            self._compute(as_arrays(unsharded), False, 0.0, ())

        def compute(shared: Any, batch: Inputs) -> Any:
            variables, rngs = shared
            arguments = (batch, train, label_smoothing, wanted)
            return self.clone().apply(
                variables, *arguments, rngs=rngs, method="_compute", mutable=["losses"]
            )

        rngs = {"dropout": self.make_rng("dropout")} if train else {}
        automatic = jax.sharding.auto_axes(compute, out_sharding=(rows, rows.update(spec=jax.P())))
        found, sown = automatic((self.variables, rngs), batch)
        if self.is_mutable_collection("losses"):
            for name, values in sown.get("losses", {}).items():
                self.put_variable("losses", name, values)
        return found

    def output_layer(self) -> tuple[Float[Array, "vocabulary hidden"], Float[Array, " vocabulary"]]:
        """The matrix W_o and the bias b that turn a hidden state into logits.

        If you override it, leave out `super().setup()`.
        """
        kernel = self._embedding_matrix() if self.tied else self.output_kernel
        return jnp.asarray(kernel), jnp.asarray(self.output_bias)

    def _logits(self, hidden: Array) -> Array:
        """W_o h + b, whose softmax is the next word's distribution (Elliott et al., eq. 3)."""
        kernel, bias = self.output_layer()
        return hidden @ kernel.T + bias[None, None]

    def _losses(self, hidden: Array, targets: Array, label_smoothing: float) -> Array:
        """-log p(target) for each step (the terms of MAT's eq. 1, 2 and 19)."""
        # The recurrences put the steps first, so in that order nothing moves.
        order = (0, 1) if is_partitioned(hidden) else (1, 0)
        hidden, targets = hidden.transpose(*order, 2), targets.transpose(order).ravel()
        rows = hidden.reshape(-1, hidden.shape[2])
        kernel, bias = self.output_layer()
        losses = token_losses(rows, kernel, bias, targets)
        if label_smoothing:
            losses += label_smoothing * smoothing_term(rows, kernel, bias, targets)
        return losses.reshape(hidden.shape[:2]).transpose(order)

    def search_tables(self) -> dict[str, Array | None]:
        """The collection "tables": `word_table`, and the output layer padded to whole blocks."""
        spare = (0, -self.vocabulary_size % WORD_BLOCK)
        kernel, bias = self.output_layer()
        kernel = jnp.pad(kernel, (spare, (0, _BIAS_COLUMNS)))
        bias = jnp.pad(bias, spare, constant_values=IMPOSSIBLE)
        return {"words": self.word_table(), "output": kernel.at[:, -_BIAS_COLUMNS].set(bias)}

    def search_logits(self, hidden: Float[Array, "batch beam hidden"]) -> Array:
        """The logits by the output table. It holds the bias too, which saves a pass over them."""
        ones = jnp.ones((*hidden.shape[:2], _BIAS_COLUMNS))
        table: Array = self.get_variable("tables", "output")
        return times_table(jnp.concatenate([hidden, ones], axis=2), table)


def build_model(
    config: Config, vocabulary_size: int, special: SpecialTokens = SpecialTokens(), **fixed: Any
) -> Captioner:
    """The module of the config's `model.kind`. A pretrained one has further `fixed` fields."""
    module = MODULES[config.model.kind]
    own = {one.name for one in fields(module)}
    values = {
        x.name: getattr(config.model, x.name) for x in fields(config.model) if x.name != "kind"
    }
    if "language_count" in own:
        values["language_count"] = 1 + len(config.data.more_targets)
    if "source_vector" in own:
        values["source_vector"] = bool(config.source_model)
    elif config.source_model:
        raise MmcapError(
            f"a model of kind {config.model.kind} takes no source sentence from a source model. "
            "Remove the key source_model."
        )
    return module(vocabulary_size=vocabulary_size, special=special, **values | fixed)


def declared_inputs(config: Config) -> frozenset[str]:
    """What the config's model reads, which does not depend on its vocabulary."""
    return build_model(config, vocabulary_size=1).reads


def initial_params(model: Captioner, widths: Mapping[str, int], key: jax.Array) -> Params:
    """Initialise a model whose inputs have these widths."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    batch = {"tokens": tokens, "source": tokens, "language": tokens[0], "object_count": tokens[0]}
    batch |= {"object_labels": tokens, "object_scores": jnp.zeros((1, 1))}
    batch["object_boxes"] = jnp.zeros((1, 1, 4))
    for name in widths.keys() & {"image", "source_vector"}:
        batch[name] = jnp.zeros((1, widths[name]))
    if "objects" in widths:
        batch["objects"] = jnp.zeros((1, 1, widths["objects"]))
    return model.init({"params": key}, batch)["params"]
