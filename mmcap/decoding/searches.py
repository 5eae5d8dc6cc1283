"""Greedy search, sampling and beam search. They know a step function, and nothing of the model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.decoding.loop import run_until_done
from mmcap.decoding.options import DecodeOptions
from mmcap.decoding.processors import Prefix, Processor, Rows, processors_for
from mmcap.decoding.sampling import draw, draws_shape, seeded_draws
from mmcap.kernels.precision import matmul_precision
from mmcap.kernels.top_k import top_k
from mmcap.text.vocabulary import SpecialTokens

Step = Callable[[Any, Array, Array, Rows], tuple[Array, Any]]


class Hypotheses(NamedTuple):
    """The result of a search. A beam's hypotheses come best first.

    Attributes:
        tokens: Of shape (batch, hypotheses, max_length), with padding after EOS.
        scores: Of shape (batch, hypotheses). A search gives log-probability / length **
            length_penalty, and sampling the log-probability. A place with no hypothesis has -inf.
    """

    tokens: Array
    scores: Array


class _Problem(NamedTuple):
    """What stays the same during a search."""

    step: Step
    options: DecodeOptions
    special: SpecialTokens
    processors: Sequence[Processor]
    slots: int | None

    def predict(self, model_state: Any, last: Array, prefix: Prefix) -> tuple[Array, Array, Any]:
        """The processed logits, the log of the model's own normaliser, and its next state."""
        with matmul_precision(self.options.precision):
            logits, model_state = self.step(model_state, last, prefix.position, prefix.rows)
        normaliser = jax.nn.logsumexp(logits, axis=2)
        for process in self.processors:
            logits = process(logits, prefix)
        return logits, normaliser, model_state


class _PathState(NamedTuple):
    """The state of greedy search and of sampling, where no hypothesis branches."""

    position: Int[Array, " batch"]
    paths: Hypotheses
    last: Int[Array, "batch paths"]
    ended: Bool[Array, "batch paths"]
    model: Any


class _BeamState(NamedTuple):
    position: Int[Array, " batch"]
    alive: Hypotheses  # scored by log-probability
    last: Int[Array, "batch beam"]
    finished: Hypotheses  # scored with the length penalty
    model: Any


def _blank(problem: _Problem, batch: Any, count: int, score: float) -> Hypotheses:
    tokens = jnp.full((batch, count, problem.options.max_length), problem.special.pad, jnp.int32)
    return Hypotheses(tokens, jnp.full((batch, count), score, jnp.float32))


def _append(tokens: Array, position: Int[Array, " batch"], last: Int[Array, "batch beam"]) -> Array:
    here = jnp.arange(tokens.shape[2])[None, None] == position[:, None, None]
    return jnp.where(here, last[..., None], tokens)


def _follow_paths(
    problem: _Problem, model_state: Any, choose: Callable[[Array, Prefix], Array]
) -> Hypotheses:
    """Extend each hypothesis by the token that `choose` picks, until all have ended."""
    special = problem.special

    def advance(state: _PathState, rows: Rows) -> _PathState:
        prefix = Prefix(state.paths.tokens, state.position, rows)
        logits, normaliser, model = problem.predict(state.model, state.last, prefix)
        last = jnp.where(state.ended, special.pad, choose(logits, prefix))
        log_prob = jnp.take_along_axis(logits, last[..., None], axis=2)[..., 0] - normaliser
        paths = Hypotheses(
            _append(state.paths.tokens, state.position, last),
            state.paths.scores + jnp.where(state.ended, 0, log_prob),
        )
        # Padding is chosen only where the processors allow no token at all.
        ended = (last == special.eos) | (last == special.pad)
        return _PathState(state.position + 1, paths, last, ended, model)

    def running(state: _PathState) -> Array:
        return (state.position < problem.options.max_length) & ~state.ended.all(axis=1)

    batch, count = jax.tree.leaves(model_state)[0].shape[:2]
    start = _PathState(
        position=jnp.zeros((batch,), jnp.int32),
        paths=_blank(problem, batch, count, 0.0),
        last=jnp.full((batch, count), special.bos, jnp.int32),
        ended=jnp.zeros((batch, count), bool),
        model=model_state,
    )
    return run_until_done(advance, running, start, problem.slots).paths


def _greedy(problem: _Problem, model_state: Any) -> Hypotheses:
    def likeliest(logits: Array, prefix: Prefix) -> Array:
        return top_k(logits, jnp.zeros(logits.shape[:2]), 1, problem.special).tokens

    tokens, log_probs = _follow_paths(problem, model_state, likeliest)
    is_word = (tokens != problem.special.pad) & (tokens != problem.special.eos)
    lengths = jnp.minimum(is_word.sum(axis=2) + 1.0, problem.options.max_length)
    return Hypotheses(tokens, log_probs / lengths**problem.options.length_penalty)


def _sample(problem: _Problem, model_state: Any, draws: Array) -> Hypotheses:
    batch, count, length, _ = draws.shape

    def drawn(logits: Array, prefix: Prefix) -> Array:
        own = draws[jnp.arange(batch)[prefix.rows], :, jnp.minimum(prefix.position, length - 1)]
        return draw(logits, own, problem.options.temperature, problem.special)

    model_state = jax.tree.map(lambda x: jnp.repeat(x, count, axis=1), model_state)
    return _follow_paths(problem, model_state, drawn)


def _take(tree: Any, columns: Int[Array, "batch chosen"]) -> Any:
    rows = jnp.arange(columns.shape[0])[:, None]
    return jax.tree.map(lambda x: x[rows, columns], tree)


def _joined(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), first, second)


def _best(pool: Hypotheses, count: int) -> Hypotheses:
    """In a tie, the earlier hypothesis wins."""
    _, columns = lax.top_k(pool.scores, count)
    return _take(pool, columns)


def _beam_search(problem: _Problem, model_state: Any) -> Hypotheses:
    """A hypothesis that ends leaves the beam.

    An image is done once no hypothesis in its beam can still enter its n best. Unfinished
    hypotheses fill the places that finished ones leave empty.
    """
    options, special, n_best = problem.options, problem.special, problem.options.hypotheses

    def advance(state: _BeamState, rows: Rows) -> _BeamState:
        prefix = Prefix(state.alive.tokens, state.position, rows)
        logits, normaliser, model = problem.predict(state.model, state.last, prefix)
        top = top_k(logits, state.alive.scores - normaliser, options.beam, special)
        tokens = _append(_take(state.alive.tokens, top.parents), state.position, top.tokens)
        ends, length = top.tokens == special.eos, state.position[:, None] + 1.0
        ending = jnp.where(ends, top.scores / length**options.length_penalty, -jnp.inf)
        return _BeamState(
            position=state.position + 1,
            alive=Hypotheses(tokens, jnp.where(ends, -jnp.inf, top.scores)),
            last=top.tokens,
            finished=_best(_joined(state.finished, Hypotheses(tokens, ending)), n_best),
            model=_take(model, top.parents),
        )

    def upper_bound(alive: Hypotheses) -> Float[Array, "batch beam"]:
        """No continuation scores more, since log-probabilities only fall and lengths only grow."""
        return alive.scores / float(options.max_length) ** options.length_penalty

    def running(state: _BeamState) -> Array:
        can_win = upper_bound(state.alive).max(axis=1) > state.finished.scores[:, -1]
        return (state.position < options.max_length) & can_win

    batch = jax.tree.leaves(model_state)[0].shape[0]
    start = _BeamState(
        position=jnp.zeros((batch,), jnp.int32),
        alive=_blank(problem, batch, 1, 0.0),
        last=jnp.full((batch, 1), special.bos, jnp.int32),
        finished=_blank(problem, batch, n_best, -jnp.inf),
        model=model_state,
    )
    end = run_until_done(advance, running, start, problem.slots)
    unfinished = _best(Hypotheses(end.alive.tokens, upper_bound(end.alive)), n_best)
    found = jnp.isfinite(end.finished.scores).sum(axis=1, keepdims=True)
    place = jnp.arange(n_best)[None]
    columns = jnp.where(place < found, place, n_best + place - found)
    return _take(_joined(end.finished, unfinished), columns)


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
) -> Hypotheses:
    """Search or sample with any step function. `decode` is this function on a model's step.

    Args:
        step: Takes `(state, tokens, position, rows)` and returns `(logits, state)`. The state's
            arrays and the last `tokens` have the leading axes (rows, hypotheses), and the logits
            the shape (rows, hypotheses, vocabulary). `position` and `rows` are as in `Prefix`.
        state: The first state, as arrays with a row for each image.
        options: How to decode.
        special: The ids of the special tokens. Only EOS is ever written.
        processors: Functions from `(logits, prefix)` to logits, which run before those of the
            options. Set a logit to -inf to rule its token out. Never raise one in a beam search,
            whose stopping rule relies on scores that only fall.
        draws: For sampling, uniform numbers of shape (batch, samples, max_length, 2), in place of
            those from `options.seed`.
        slots: Advance only this many images at a time. The result is the same. On a CPU,
            240 / beam slots, and at most 96, are faster than the whole batch.

    >>> import jax, jax.numpy as jnp
    >>> def count_down(left, tokens, position, rows):
    ...     return 9 * jax.nn.one_hot(jnp.where(left > 0, 3 + left, 2), 8), left - 1
    >>> found = search(count_down, jnp.array([3, 1]), DecodeOptions(beam=2, max_length=5))
    >>> found.tokens[:, 0].tolist()
    [[6, 5, 4, 2, 0], [4, 2, 0, 0, 0]]
    """
    shapes = [jnp.shape(x)[:1] for x in jax.tree.leaves(state)]
    if len(set(shapes)) != 1 or shapes[0] == ():
        raise MmcapError("the state must be arrays that all have a row for each image.")
    if slots is not None and slots < 1:
        raise MmcapError(f"slots must be at least 1, not {slots}.")
    problem = _Problem(
        step, options, special, [*processors, *processors_for(options, special)], slots
    )
    state = jax.tree.map(lambda x: jnp.asarray(x)[:, None], state)
    if options.samples:
        if draws is None:
            draws = seeded_draws(options, jnp.arange(shapes[0][0]))
        if jnp.shape(draws) != (needed := (*shapes[0], *draws_shape(options))):
            raise MmcapError(f"draws must have the shape {needed}, not {jnp.shape(draws)}.")
        return _sample(problem, state, jnp.asarray(draws))
    if options.beam == 1 and options.n_best is None:
        return _greedy(problem, state)
    return _beam_search(problem, state)
