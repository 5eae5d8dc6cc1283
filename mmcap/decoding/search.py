"""Greedy search, sampling and beam search over a step function.

A step maps (state, tokens, images) to (logits, state). Every array has a row for each of those
images and a column for each hypothesis. The first step runs apart from the loop, on one hypothesis
an image, so the state it is given may differ in structure from the state it returns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.config.keys import Sampling
from mmcap.decoding.choices import draw, without_repeats
from mmcap.kernels.top_k import top_k
from mmcap.text.vocabulary import BOS, EOS, PAD

Images = Array | slice  # an index into the batch
Step = Callable[[Any, Array, Images], tuple[Array, Any]]

_ALL = slice(None)


class Hypotheses(NamedTuple):
    """Token rows, padded after their EOS, and their scores. An empty place scores -inf."""

    tokens: Array
    scores: Array


def _until_decided(
    advance: Callable[[tuple, Images], tuple],
    undecided: Callable[[tuple], Array],
    loop: tuple,
    slots: int | None,
) -> tuple:
    """Advance the images until all are decided. `loop` starts with each one's number of steps.

    With `slots`, each turn advances only that many undecided images, those furthest behind. Shapes
    stay fixed, and yet an image that is done costs no more arithmetic.
    """
    loop = advance(loop, _ALL)
    if slots is None or slots >= len(loop[0]):
        return lax.while_loop(lambda x: undecided(x).any(), lambda x: advance(x, _ALL), loop)

    # The next rows are picked at the end of a turn. At its start, XLA would fuse the gather into
    # the step's kernels, and could then not vectorise them.
    def pick(loop: tuple) -> tuple:
        images = lax.top_k(jnp.where(undecided(loop), -loop[0], -jnp.inf), slots)[1]
        return loop, images, jax.tree.map(lambda x: x[images], loop)

    def turn(picked: tuple) -> tuple:
        loop, images, rows = picked
        places, rows = jnp.where(undecided(rows), images, len(loop[0])), advance(rows, images)
        return pick(jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), loop, rows))

    return lax.while_loop(lambda picked: undecided(picked[2]).any(), turn, pick(loop))[0]


def _append(tokens: Array, t: Int[Array, " batch"], last: Int[Array, "batch beam"]) -> Array:
    here = jnp.arange(tokens.shape[2])[None, None] == t[:, None, None]
    return jnp.where(here, last[..., None], tokens)


def _one_at_a_time(
    step: Step,
    state: Any,
    shape: tuple[Any, int, int],
    choose: Callable[[Array, Array, Images], Array],
    slots: int | None,
    no_repeat: int,
) -> Hypotheses:
    """Extend hypotheses of this shape by `choose(logits, t, images)` until all have ended."""

    def advance(loop: tuple, images: Images) -> tuple:
        t, tokens, last, ended, scores, state = loop
        logits, state = step(state, last, images)
        last = jnp.where(
            ended, PAD, choose(without_repeats(logits, tokens, t, no_repeat), t, images)
        )
        own = jnp.take_along_axis(logits, last[..., None], axis=2)[..., 0]
        scores += jnp.where(ended, 0, own - jax.nn.logsumexp(logits, 2))
        return t + 1, _append(tokens, t, last), last, ended | (last == EOS), scores, state

    def undecided(loop: tuple) -> Array:
        return (loop[0] < shape[2]) & ~loop[3].all(axis=1)

    t, tokens, last = (
        jnp.zeros(shape[:1], jnp.int32),
        jnp.full(shape, PAD),
        jnp.full(shape[:2], BOS),
    )
    start = (t, tokens, last, jnp.zeros(shape[:2], bool), jnp.zeros(shape[:2]), state)
    _, tokens, _, _, scores, _ = _until_decided(advance, undecided, start, slots)
    return Hypotheses(tokens, scores)


def greedy(
    step: Step,
    state: Any,
    batch: Any,
    max_length: int,
    slots: int | None = None,
    no_repeat: int = 0,
) -> Int[Array, "batch 1 length"]:
    """Take the likeliest token at each step. XLA drops the scores, which nothing reads."""

    def likeliest(logits: Array, t: Array, images: Images) -> Array:
        return top_k(logits, jnp.zeros(logits.shape[:2]), 1)[2]

    return _one_at_a_time(step, state, (batch, 1, max_length), likeliest, slots, no_repeat).tokens


def sample(
    step: Step,
    state: Any,
    draws: Float[Array, "batch samples length 2"],
    sampling: Sampling,
    slots: int | None = None,
    no_repeat: int = 0,
) -> Hypotheses:
    """Independent samples with their log-probabilities, decided by uniform `draws`."""
    batch, count, length, _ = draws.shape

    def drawn(logits: Array, t: Array, images: Images) -> Array:
        own = draws[jnp.arange(batch)[images], :, jnp.minimum(t, length - 1)]
        return draw(logits, own, sampling.temperature, sampling.top_k)

    state = jax.tree.map(lambda x: jnp.repeat(x, count, axis=1), state)
    return _one_at_a_time(step, state, (batch, count, length), drawn, slots, no_repeat)


def _take(tree: Any, columns: Int[Array, "batch chosen"]) -> Any:
    rows = jnp.arange(columns.shape[0])[:, None]
    return jax.tree.map(lambda x: x[rows, columns], tree)


def _best(pools: list[Hypotheses], count: int) -> Hypotheses:
    """The best of several pools. In a tie the earlier pool wins."""
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *pools)
    return _take(pool, lax.top_k(pool.scores, count)[1])


def beam_search(
    step: Step,
    state: Any,
    batch: Any,
    max_length: int,
    width: int,
    length_penalty: float = 0.0,
    n_best: int = 1,
    slots: int | None = None,
    no_repeat: int = 0,
) -> Hypotheses:
    """The `n_best` hypotheses by log-probability / length ** length_penalty, EOS included.

    A hypothesis that ends leaves the beam. An image is decided once none in its beam can still
    enter its n best. Unfinished hypotheses fill the places that finished ones leave empty.
    """

    def advance(loop: tuple, images: Images) -> tuple:
        t, alive, last, finished, state = loop
        logits, state = step(state, last, images)
        allowed = without_repeats(logits, alive.tokens, t, no_repeat)
        scores, parents, last = top_k(allowed, alive.scores - jax.nn.logsumexp(logits, 2), width)
        tokens = _append(_take(alive.tokens, parents), t, last)
        ending = jnp.where(last == EOS, scores / (t[:, None] + 1.0) ** length_penalty, -jnp.inf)
        finished = _best([finished, Hypotheses(tokens, ending)], n_best)
        alive = Hypotheses(tokens, jnp.where(last == EOS, -jnp.inf, scores))
        return t + 1, alive, last, finished, _take(state, parents)

    def at_full_length(alive: Hypotheses) -> Array:
        """No continuation scores more: log-probabilities only fall, and lengths only grow."""
        return alive.scores / max_length**length_penalty

    def undecided(loop: tuple) -> Array:
        t, alive, _, finished, _ = loop
        return (t < max_length) & (at_full_length(alive).max(axis=1) > finished.scores[:, -1])

    def blank(count: int, score: float) -> Hypotheses:
        tokens = jnp.full((batch, count, max_length), PAD)
        return Hypotheses(tokens, jnp.full((batch, count), score, jnp.float32))

    t, last = jnp.zeros((batch,), jnp.int32), jnp.full((batch, 1), BOS)
    start = (t, blank(1, 0.0), last, blank(n_best, -jnp.inf), state)
    _, alive, _, finished, _ = _until_decided(advance, undecided, start, slots)
    unfinished = _best([Hypotheses(alive.tokens, at_full_length(alive))], n_best)
    found = jnp.isfinite(finished.scores).sum(axis=1, keepdims=True)
    place = jnp.arange(n_best)[None]
    both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), finished, unfinished)
    return _take(both, jnp.where(place < found, place, n_best + place - found))
