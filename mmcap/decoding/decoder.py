"""Running a search on a model, or on an ensemble of models."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.decoding.loop import Slots
from mmcap.decoding.options import DecodeOptions
from mmcap.decoding.problem import Step
from mmcap.decoding.processors import Processor, Rows
from mmcap.decoding.sampling import seeded_draws
from mmcap.decoding.searches import as_slots, make_problem, solve
from mmcap.kernels.precision import matmul_precision
from mmcap.kernels.sharding import with_automatic_sharding
from mmcap.models.base import Captioner, Params, shortlisted
from mmcap.models.inputs import as_arrays
from mmcap.text.vocabulary import BOS, SpecialTokens, Vocabulary


class Decoded(NamedTuple):
    """The result of `decode`.

    Attributes:
        tokens: Of shape (batch, hypotheses, max_length), with padding after EOS.
        scores: Of shape (batch, hypotheses), as in `Hypotheses`.
        attention: If the options ask for it, the weights behind each token of the first
            hypothesis, of shape (batch, max_length, items).
    """

    tokens: Array
    scores: Array
    attention: Array | None


class Precomputed(NamedTuple):
    """Parameters together with the tables that `precompute` has computed from them."""

    params: Params
    tables: Any


def _with_tables(model: Captioner, params: Mapping[str, Any]) -> Precomputed:
    if "embedding" not in params:
        raise MmcapError("these are not a model's parameters. Pass `model.init(...)['params']`.")
    params = jax.tree.map(jnp.asarray, params)
    return Precomputed(params, model.apply({"params": params}, method="search_tables"))


@checked
def precompute(model: Captioner, params: Mapping[str, Any]) -> Precomputed:
    """Compute once what depends only on the weights. Pass it to `decode` as the parameters.

    An example is each embedding multiplied by the LSTM's input matrix. Otherwise `decode` computes
    these tables for every batch, which matters when batches are small. They are computed in
    float32 on every device, so they serve a search of any `precision`.

    >>> import jax, numpy as np
    >>> from mmcap import models
    >>> model = models.Elliott(vocabulary_size=50, hidden=8)
    >>> batch = {"image": np.ones((2, 16)), "tokens": np.ones((2, 5), int)}
    >>> params = precompute(model, jax.jit(model.init)(jax.random.key(0), batch)["params"])
    >>> decode(model, params, batch, DecodeOptions(max_length=4)).tokens.shape
    (2, 1, 4)
    """
    with matmul_precision("float32"):
        return _with_tables(model, params)


class _Member:
    """A model that has encoded a batch."""

    def __init__(self, model: Captioner, params: Any, inputs: Any, options: DecodeOptions) -> None:
        if not isinstance(params, Precomputed):
            params = _with_tables(model, params)
        if options.shortlist is not None:
            params = params._replace(tables=shortlisted(params.tables, options.shortlist))
        self.model, self._variables = model, params._asdict()
        self.inputs = as_arrays(inputs)
        self._encoded = self._call("encode", self.inputs, False)
        self._memory, state = self._call("start_search", *self._encoded, options.max_length)
        self.first_state = self._call("_for_own_search", state)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self.model.apply(self._variables, *arguments, method=method)

    def step(self, state: Any, tokens: Array, position: Array, rows: Rows) -> tuple[Array, Any]:
        memory = jax.tree.map(lambda x: x[rows], self._memory)
        hidden, state = self._call("step", memory, state, tokens, position)
        return self._call("search_logits", hidden), state

    def attention(self, written: Array) -> Array:
        """Read the written tokens again for their weights, so that the search carries none."""
        tokens = jnp.pad(written[:, :-1], ((0, 0), (1, 0)), constant_values=BOS)
        _, weights = self._call("teacher_force", *self._encoded, tokens, False)
        return weights


def _ensemble(members: Sequence[_Member]) -> Step:
    """A step function whose probabilities are the mean of the members'. Its state is a list."""

    def step(states: Any, tokens: Array, position: Array, rows: Rows) -> tuple[Array, Any]:
        pairs = zip(members, states, strict=True)
        results = [member.step(state, tokens, position, rows) for member, state in pairs]
        logits, states = map(list, zip(*results, strict=True))
        if len(members) == 1:
            return logits[0], states
        return jax.nn.logsumexp(jnp.stack(list(map(jax.nn.log_softmax, logits))), axis=0), states

    return step


def _members(model: Any, params: Any, inputs: Any, options: DecodeOptions) -> list[_Member]:
    models, params = ([model], [params]) if isinstance(model, Captioner) else (list(model), params)
    if not isinstance(inputs, list | tuple):
        inputs = [inputs] * len(models)
    if not (
        models and isinstance(params, list | tuple) and len(models) == len(params) == len(inputs)
    ):
        raise MmcapError("an ensemble needs a list of models, and a list of their parameters.")
    if len({one.vocabulary_size for one in models}) > 1:
        raise MmcapError("the models of an ensemble must have the same vocabulary.")
    if options.attention and len(models) > 1:
        raise MmcapError("an ensemble has no single attention. Leave out --attention.")
    if options.attention and not models[0].attends:
        raise MmcapError("this model has no attention. Leave out --attention or --pictures.")
    return [_Member(*own, options) for own in zip(models, params, inputs, strict=True)]


@checked
def decode(
    model: Captioner | Sequence[Captioner],
    params: Any,
    inputs: Any,
    options: DecodeOptions = DecodeOptions(),
    *,
    processors: Sequence[Processor] = (),
    draws: Any = None,
    slots: int | None = None,
    vocabulary: Vocabulary | None = None,
) -> Decoded:
    """Caption a batch. This is a pure function, to be run under `jax.jit`.

    Args:
        model: A module, or a list of modules that decode together by their mean probabilities.
        params: Its parameters or the result of `precompute`, or a list with each member's.
        inputs: A batch, as from `Dataset.inputs`, or a list with each member's. An image's samples
            depend on the seed and on its "index", or else on its row in the batch.
        options: How to decode.
        processors: Your own constraints, as in `search`.
        draws: Your own random numbers, as in `search`.
        slots: The number of images to decode at a time, as in `search`.
        vocabulary: The model's vocabulary, for constraints on the text, as in `search`.

    >>> import jax, numpy as np
    >>> from mmcap import models
    >>> model = models.Elliott(vocabulary_size=50, hidden=8)
    >>> batch = {"image": np.ones((2, 16)), "tokens": np.ones((2, 5), int)}
    >>> params = jax.jit(model.init)(jax.random.key(0), batch)["params"]
    >>> run = jax.jit(decode, static_argnums=0)
    >>> run(model, params, batch, DecodeOptions(beam=3, n_best=2, max_length=6)).tokens.shape
    (2, 2, 6)
    """
    given = {"processors": processors, "draws": draws, "vocabulary": vocabulary}
    return run_decode(model, params, inputs, options, slots=as_slots(slots), **given)


def run_decode(
    model: Any,
    params: Any,
    inputs: Any,
    options: DecodeOptions,
    *,
    processors: Sequence[Processor] = (),
    draws: Any = None,
    slots: Slots | None = None,
    vocabulary: Vocabulary | None = None,
    scored: bool = True,
) -> Decoded:
    """`decode` for the commands, which save the work on padding rows and on unread scores."""

    def run(shared: Any, batch: Any) -> Decoded:
        (params, options), (inputs, draws) = shared, batch
        members = _members(model, params, inputs, options)
        if vocabulary is not None and len(vocabulary) != members[0].model.vocabulary_size:
            raise MmcapError("the vocabulary is not the model's, since their sizes differ.")
        first, states = members[0], [member.first_state for member in members]
        if options.samples and draws is None and "index" in first.inputs:
            draws = seeded_draws(options, first.inputs["index"])
        step, special = _ensemble(members), SpecialTokens()
        problem = make_problem(step, options, special, processors, slots, vocabulary)
        found = solve(problem, states, draws, scored)
        return Decoded(*found, first.attention(found.tokens[:, 0]) if options.attention else None)

    with matmul_precision(options.precision):
        return with_automatic_sharding(run, (params, options), (inputs, draws))
