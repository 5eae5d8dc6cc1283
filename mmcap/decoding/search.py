"""Greedy and beam search over a step function.

A step maps (state, tokens, images) to (logits, state). Every array has a row for each of those
images and a column for each hypothesis. The first step runs apart from the loop, on one hypothesis
an image, so the state it is given may differ in structure from the state it returns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mmcap.decoding.top_k import top_k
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


def greedy(
    step: Step, state: Any, batch: Any, max_length: int, slots: int | None = None
) -> Int[Array, "batch 1 length"]:
    """Take the likeliest token at each step, until every image has ended."""

    def advance(loop: tuple, images: Images) -> tuple:
        t, tokens, last, ended, state = loop
        logits, state = step(state, last, images)
        last = jnp.where(ended, PAD, top_k(logits, jnp.zeros(last.shape), 1)[2])
        return t + 1, _append(tokens, t, last), last, ended | (last == EOS), state

    def undecided(loop: tuple) -> Array:
        return (loop[0] < max_length) & ~loop[3][:, 0]

    t, tokens = jnp.zeros((batch,), jnp.int32), jnp.full((batch, 1, max_length), PAD)
    start = (t, tokens, jnp.full((batch, 1), BOS), jnp.zeros((batch, 1), bool), state)
    return _until_decided(advance, undecided, start, slots)[1]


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
) -> Hypotheses:
    """The `n_best` hypotheses by log-probability / length ** length_penalty, EOS included.

    A hypothesis that ends leaves the beam. An image is decided once none in its beam can still
    enter its n best. Unfinished hypotheses fill the places that finished ones leave empty.
    """

    def advance(loop: tuple, images: Images) -> tuple:
        t, alive, last, finished, state = loop
        logits, state = step(state, last, images)
        scores, parents, last = top_k(logits, alive.scores - jax.nn.logsumexp(logits, 2), width)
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
