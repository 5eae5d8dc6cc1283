"""Greedy search and sampling, and `search`. They know a step function, and nothing of the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.decoding.beam import beam_search
from mmcap.decoding.consensus import agreement
from mmcap.decoding.constraints import automata_for
from mmcap.decoding.loop import Slots, run_until_done
from mmcap.decoding.options import DecodeOptions
from mmcap.decoding.problem import Carried, Hypotheses, Problem, Step, append, take
from mmcap.decoding.processors import Prefix, Processor, Rows, processors_for
from mmcap.decoding.sampling import draw, draws_shape, seeded_draws
from mmcap.kernels.top_k import top_k
from mmcap.text.vocabulary import SpecialTokens, Vocabulary


class _PathState(NamedTuple):
    """The state of greedy search and of sampling, where no hypothesis branches."""

    position: Int[Array, " batch"]
    paths: Hypotheses
    last: Int[Array, "batch paths"]
    ended: Bool[Array, "batch paths"]
    carried: Carried


def _follow_paths(
    problem: Problem, carried: Carried, choose: Callable[[Array, Prefix], Array]
) -> Hypotheses:
    """Extend each hypothesis by the token that `choose` picks, until all have ended."""
    special = problem.special

    def advance(state: _PathState, rows: Rows) -> _PathState:
        prefix = Prefix(state.paths.tokens, state.position, rows)
        logits, normaliser, after = problem.predict(state.carried, state.last, prefix)
        last = jnp.where(state.ended, special.pad, choose(logits, prefix))
        log_prob = jnp.take_along_axis(logits, last[..., None], axis=2)[..., 0] - normaliser
        paths = Hypotheses(
            append(state.paths.tokens, state.position, last),
            state.paths.scores + jnp.where(state.ended, 0, log_prob),
        )
        # Padding is chosen only where the processors allow no token at all.
        ended = (last == special.eos) | (last == special.pad)
        return _PathState(state.position + 1, paths, last, ended, after)

    def running(state: _PathState) -> Array:
        return (state.position < problem.options.max_length) & ~state.ended.all(axis=1)

    batch, count = jax.tree.leaves(carried)[0].shape[:2]
    start = _PathState(
        position=jnp.zeros((batch,), jnp.int32),
        paths=problem.blank(batch, count, 0.0),
        last=jnp.full((batch, count), special.bos, jnp.int32),
        ended=jnp.zeros((batch, count), bool),
        carried=carried,
    )
    return run_until_done(advance, running, start, problem.slots).paths


def _greedy(problem: Problem, carried: Carried) -> Hypotheses:
    def likeliest(logits: Array, prefix: Prefix) -> Array:
        return top_k(logits, jnp.zeros(logits.shape[:2]), 1, problem.special).tokens

    tokens, log_probs = _follow_paths(problem, carried, likeliest)
    is_word = (tokens != problem.special.pad) & (tokens != problem.special.eos)
    lengths = jnp.minimum(is_word.sum(axis=2) + 1.0, problem.options.max_length)
    return Hypotheses(tokens, log_probs / lengths**problem.options.length_penalty)


def _sample(problem: Problem, carried: Carried, draws: Array) -> Hypotheses:
    batch, count, length, _ = draws.shape

    def drawn(logits: Array, prefix: Prefix) -> Array:
        own = draws[jnp.arange(batch)[prefix.rows], :, jnp.minimum(prefix.position, length - 1)]
        return draw(logits, own, problem.options.temperature, problem.special)

    carried = jax.tree.map(lambda x: jnp.repeat(x, count, axis=1), carried)
    return _follow_paths(problem, carried, drawn)


def _by_consensus(problem: Problem, samples: Hypotheses) -> Hypotheses:
    merits = lax.map(partial(agreement, special=problem.special), samples.tokens)
    return take(samples, lax.top_k(merits, problem.options.hypotheses)[1])


@checked
def search(
    step: Step,
    state: Any,
    options: DecodeOptions,
    *,
    special: SpecialTokens = SpecialTokens(),
    processors: Sequence[Processor] = (),
    draws: Any = None,
    slots: int | None = None,
    vocabulary: Vocabulary | None = None,
) -> Hypotheses:
    """Search or sample with any step function. `decode` is this function on a model's step.

    Args:
        step: Takes `(state, tokens, position, rows)` and returns `(logits, state)`. The state's
            arrays and the last `tokens` have the leading axes (rows, hypotheses), and the logits
            the shape (rows, hypotheses, vocabulary). `position` and `rows` are as in `Prefix`.
        state: The first state, as arrays with a row for each image.
        options: How to decode.
        special: The ids of the special tokens. Of these, the search can write only EOS.
        processors: Functions from `(logits, prefix)` to logits, which run before those of the
            options. Set a logit to -inf to rule its token out. Never raise one in a beam search,
            whose stopping rule relies on scores that only fall.
        draws: Two uniform numbers in [0, 1) for each sampled token, of shape (batch, samples,
            max_length, 2), in place of those from `options.seed`.
        slots: Decode at most this many images at a time. The result is the same. On a CPU,
            `min(96, 240 // beam)` is faster than decoding the whole batch at once.
        vocabulary: Needed for the options `prefix`, `require` and `forbid`. With a vocabulary of
            subwords, sampling also never writes an incomplete UTF-8 character.

    >>> import jax, jax.numpy as jnp
    >>> def count_down(left, tokens, position, rows):
    ...     return 9 * jax.nn.one_hot(jnp.where(left > 0, 3 + left, 2), 8), left - 1
    >>> found = search(count_down, jnp.array([3, 1]), DecodeOptions(beam=2, max_length=5))
    >>> found.tokens[:, 0].tolist()
    [[6, 5, 4, 2, 0], [4, 2, 0, 0, 0]]
    """
    if vocabulary is not None and special != vocabulary.special:
        raise MmcapError("a vocabulary has its own special tokens. Leave out `special`.")
    problem = make_problem(step, options, special, processors, as_slots(slots), vocabulary)
    return solve(problem, state, draws)


def as_slots(size: int | None) -> Slots | None:
    if size is not None and size < 1:
        raise MmcapError(f"slots must be at least 1, not {size}.")
    return None if size is None else Slots(size)


def make_problem(
    step: Step,
    options: DecodeOptions,
    special: SpecialTokens,
    processors: Sequence[Processor],
    slots: Slots | None,
    vocabulary: Vocabulary | None,
) -> Problem:
    processors = [*processors, *processors_for(options, special)]
    return Problem(step, options, special, processors, automata_for(options, vocabulary), slots)


def solve(problem: Problem, state: Any, draws: Any, scored: bool = True) -> Hypotheses:
    """Run the search that the options ask for. Unless `scored`, its scores may mean nothing."""
    options, shapes = problem.options, [jnp.shape(x)[:1] for x in jax.tree.leaves(state)]
    if len(set(shapes)) != 1 or shapes[0] == ():
        raise MmcapError("the state must be arrays that all have a row for each image.")
    carried = Carried(state, [jnp.zeros(shapes[0], jnp.int32) for _ in problem.automata])
    carried = jax.tree.map(lambda x: jnp.asarray(x)[:, None], carried)
    if options.samples:
        if draws is None:
            draws = seeded_draws(options, jnp.arange(shapes[0][0]))
        if jnp.shape(draws) != (needed := (*shapes[0], *draws_shape(options))):
            raise MmcapError(f"draws must have the shape {needed}, not {jnp.shape(draws)}.")
        samples = _sample(problem._replace(scored=scored), carried, jnp.asarray(draws))
        return samples if options.mbr is None else _by_consensus(problem, samples)
    if options.beam == 1 and options.n_best is None and options.require is None:
        return _greedy(problem._replace(scored=scored), carried)
    return beam_search(problem, carried)
