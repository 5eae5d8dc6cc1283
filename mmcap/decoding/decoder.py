"""The entries to the searches: `search` for any step function, and `decode` for a model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mmcap.config.decoding import DecodeOptions
from mmcap.data.batches import FILLER
from mmcap.decoding.beam import beam_search
from mmcap.decoding.constraints import automata_for
from mmcap.decoding.loop import (
    Carried,
    Hypotheses,
    Problem,
    Processor,
    Rows,
    Slots,
    Step,
    processors_for,
)
from mmcap.decoding.sampling import greedy_search, sample
from mmcap.io.errors import MmcapError
from mmcap.io.validation import checked
from mmcap.kernels.cache import has_cache, in_place
from mmcap.kernels.matmul import in_memory, matmul_precision
from mmcap.models.base import Captioner, Params, as_arrays, explicit_sharding
from mmcap.text.vocabulary import SpecialTokens, Vocabulary


def _slots(size: int | None, index: Array, state: Any) -> Slots | None:
    if size is None:
        return None
    if size < 1:
        raise MmcapError(f"slots must be at least 1, not {size}.")
    # A tail is one more loop to compile. It pays if the last images are much of the batch's work.
    # A cache belongs to its slot, so its image cannot move to a tail.
    has_tail = size >= 8 and size // 2 < len(index) <= 16 * size and not has_cache(state)
    return Slots(size, index == FILLER, size // 8 if has_tail else None)


@checked
def search(
    step: Step,
    state: Any,
    options: DecodeOptions,
    *,
    special: SpecialTokens | None = None,
    processors: Sequence[Processor] = (),
    draws: Any = None,
    slots: int | None = None,
    vocabulary: Vocabulary | None = None,
    index: Any = None,
    scored: bool = True,
) -> Hypotheses:
    """Search or sample with any step function. `decode` is this function on a model's step.

    Args:
        step: Takes `(state, tokens, position, rows)` and returns `(logits, state)`. The state's
            arrays and the last `tokens` have the leading axes (rows, hypotheses), and the logits
            the shape (rows, hypotheses, vocabulary). `position` and `rows` are as in `Prefix`.
        state: The first state, as arrays with a row for each image.
        options: How to decode.
        special: The ids of the special tokens, of which the search can write only EOS. The
            default is the vocabulary's, or else `SpecialTokens()`.
        processors: Functions from `(logits, prefix)` to logits, which run before those of the
            options. Set a logit to -inf to rule its token out. Never raise one in a beam search,
            whose stopping rule relies on scores that only fall.
        draws: Two uniform numbers in [0, 1) for each sampled token, of shape (batch, samples,
            max_length, 2), in place of those from `options.seed`.
        slots: Decode at most this many images at a time. The result is the same. On a CPU,
            `min(96, 240 // beam)` is faster than decoding the whole batch at once.
        vocabulary: Needed for the options `prefix`, `require` and `forbid`. With a vocabulary of
            subwords, sampling also never writes an incomplete UTF-8 character.
        index: An integer for each image, by default its row. An image's samples depend only on
            it and the seed. With `slots`, a row whose index is -1 is padding, and is not finished.
        scored: False saves the softmax of greedy search and sampling, whose scores are then wrong.

    >>> import jax, jax.numpy as jnp
    >>> def count_down(left, tokens, position, rows):
    ...     return 9 * jax.nn.one_hot(jnp.where(left > 0, 3 + left, 2), 8), left - 1
    >>> found = search(count_down, jnp.array([3, 1]), DecodeOptions(beam=2, max_length=5))
    >>> found.tokens[:, 0].tolist()
    [[6, 5, 4, 2, 0], [4, 2, 0, 0, 0]]
    """
    shapes = {jnp.shape(x)[:1] for x in jax.tree.leaves(state)}
    if len(shapes) != 1 or () in shapes:
        raise MmcapError("the state must be arrays that all have a row for each image.")
    if special is None:
        special = SpecialTokens() if vocabulary is None else vocabulary.special
    if vocabulary is not None and special != vocabulary.special:
        raise MmcapError("the vocabulary has other special ids. Pass special=vocabulary.special.")
    index = jnp.arange(shapes.pop()[0]) if index is None else jnp.asarray(index)
    automata = automata_for(options, vocabulary) if options.has_wording or options.samples else []
    processors = [*processors, *processors_for(options, special)]
    problem = Problem(
        step, options, special, processors, automata, _slots(slots, index, state), scored
    )
    # Otherwise a CPU's XLA takes seconds to look up the automata's first step while it compiles.
    starts = [in_memory(jnp.zeros(index.shape, jnp.int32)) for _ in automata]
    carried = Carried(state, starts)
    carried = jax.tree.map(lambda x: jnp.asarray(x)[:, None], carried)
    if options.samples:
        return sample(problem, carried, index, draws)
    if options.beam == 1 and options.n_best is None and options.require is None:
        return greedy_search(problem, carried)
    return beam_search(problem._replace(scored=True), carried)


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
    if not params or "params" in params:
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


def _variables(model: Captioner, params: Any, options: DecodeOptions) -> dict[str, Any]:
    params, tables = params if isinstance(params, Precomputed) else _with_tables(model, params)
    if options.shortlist is not None:
        tables = tables | {"output": tables["output"][: options.shortlist]}
    if options.precision == "bfloat16":  # here they are rounded once, and not at every step
        large = {name: tables[name] for name in ("output", "layers") if name in tables}
        tables = tables | jax.tree.map(lambda x: x.astype("bfloat16") if x.ndim == 2 else x, large)
    return {"params": params, "tables": tables}


def _check_members(
    models: list[Captioner], options: DecodeOptions, vocabulary: Vocabulary | None
) -> None:
    if len({(one.vocabulary_size, one.special) for one in models}) > 1:
        raise MmcapError("the models of an ensemble must have the same vocabulary.")
    if vocabulary is not None and len(vocabulary) != models[0].vocabulary_size:
        raise MmcapError("the vocabulary is not the model's, since their sizes differ.")
    if options.attention and len(models) > 1:
        raise MmcapError("an ensemble has no single attention. Leave out --attention.")
    if options.attention and not models[0].attends:
        raise MmcapError("this model has no attention. Leave out --attention or --pictures.")


def caches_stay(models: Sequence[Captioner]) -> bool:
    """Whether their search keeps its caches in place, and so needs them for its slots only."""
    return all(model._steps_in_place for model in models)


def _decode(models: list[Captioner], shared: Any, by_row: Any, **given: Any) -> Decoded:
    """Search by the mean of the models' probabilities. The state is a list of their states."""
    (params, options), (inputs, draws), special = shared, by_row, models[0].special
    calls, encoded, memories, states = [], [], [], []
    for model, own, batch in zip(models, params, inputs, strict=True):
        call: Any = partial(model.apply, _variables(model, own, options))
        calls.append(call)
        encoded.append(call(as_arrays(batch), False, method="encode"))
        memory, state = call(*encoded[-1], options.max_length, method="start_search")
        memories.append(memory)
        states.append(in_place(state) if caches_stay(models) else state)

    def step(states: Any, tokens: Array, position: Array, rows: Rows) -> tuple[Array, Any]:
        logits, after = [], []
        for call, memory, state in zip(calls, memories, states, strict=True):
            memory = jax.tree.map(lambda x: x[rows], memory)
            hidden, state = call(memory, state, tokens, position, method="step")
            logits.append(call(hidden, method="search_logits"))
            after.append(state)
        if len(logits) == 1:
            return logits[0], after
        return jax.nn.logsumexp(jnp.stack(list(map(jax.nn.log_softmax, logits))), axis=0), after

    index = inputs[0].get("index")
    found = search(step, states, options, special=special, index=index, draws=draws, **given)
    if not options.attention:
        return Decoded(*found, None)
    # The written tokens are read again for their weights, so that the search carries none.
    tokens = jnp.pad(found.tokens[:, 0, :-1], ((0, 0), (1, 0)), constant_values=special.bos)
    return Decoded(*found, calls[0](*encoded[0], tokens, False, method="teacher_force")[1])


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
    scored: bool = True,
) -> Decoded:
    """Caption a batch. This is a pure function, to be run under `jax.jit`.

    Args:
        model: A module, or a list of modules that decode together by their mean probabilities.
        params: Its parameters or the result of `precompute`, or a list with each member's.
        inputs: A batch, as from `Dataset.inputs`, or a list with each member's. Its "index" is
            the `index` of `search`, on which samples depend.
        options: How to decode.
        processors: Your own constraints, as in `search`.
        draws: Your own random numbers, as in `search`.
        slots: The number of images to decode at a time, as in `search`.
        vocabulary: The model's vocabulary, for constraints on the text, as in `search`.
        scored: Whether the scores are needed, as in `search`.

    >>> import jax, numpy as np
    >>> from mmcap import models
    >>> model = models.Elliott(vocabulary_size=50, hidden=8)
    >>> batch = {"image": np.ones((2, 16)), "tokens": np.ones((2, 5), int)}
    >>> params = jax.jit(model.init)(jax.random.key(0), batch)["params"]
    >>> run = jax.jit(decode, static_argnums=0)
    >>> run(model, params, batch, DecodeOptions(beam=3, n_best=2, max_length=6)).tokens.shape
    (2, 2, 6)
    """
    models, params = ([model], [params]) if isinstance(model, Captioner) else (list(model), params)
    if not isinstance(inputs, list | tuple):
        inputs = [inputs] * len(models)
    if not (
        models and isinstance(params, list | tuple) and len(models) == len(params) == len(inputs)
    ):
        raise MmcapError("an ensemble needs a list of models, and a list of their parameters.")
    _check_members(models, options, vocabulary)
    run = partial(
        _decode, models, processors=processors, slots=slots, vocabulary=vocabulary, scored=scored
    )
    shared, by_row = (params, options), (inputs, draws)
    with matmul_precision(options.precision):
        if (rows := explicit_sharding(shared, by_row)) is None:
            return run(shared, by_row)
        return jax.sharding.auto_axes(run, out_sharding=rows)(shared, by_row)
