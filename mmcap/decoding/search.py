"""Greedy and beam search over a step function.

A step maps (state, tokens) to (logits, state). Every array has a row for each image and a column
for each hypothesis. The first step runs apart from the loop, on one hypothesis an image, so the
state it is given may differ in structure from the state it returns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.text.vocabulary import BOS, EOS, PAD, UNK

Step = Callable[[Any, Array], tuple[Array, Any]]


class Hypotheses(NamedTuple):
    """Token rows, padded after their EOS, and their scores. An empty place scores -inf."""

    tokens: Array
    scores: Array


def _without_specials(logits: Float[Array, "batch beam words"]) -> Float[Array, "batch beam words"]:
    token = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
    return jnp.where((token == PAD) | (token == BOS) | (token == UNK), -jnp.inf, logits)


def greedy(step: Step, state: Any, batch: int, max_length: int) -> Int[Array, "batch 1 length"]:
    """Take the likeliest token at each step, until every image has ended."""

    def advance(loop: tuple) -> tuple:
        t, tokens, last, ended, state = loop
        logits, state = step(state, last)
        last = jnp.where(ended, PAD, _without_specials(logits).argmax(axis=2))
        return t + 1, tokens.at[:, :, t].set(last), last, ended | (last == EOS), state

    tokens = jnp.full((batch, 1, max_length), PAD)
    first = advance((0, tokens, jnp.full((batch, 1), BOS), jnp.zeros((batch, 1), bool), state))
    return lax.while_loop(lambda loop: (loop[0] < max_length) & ~loop[3].all(), advance, first)[1]


def _take(tree: Any, columns: Int[Array, "batch chosen"]) -> Any:
    rows = jnp.arange(len(columns))[:, None]
    return jax.tree.map(lambda x: x[rows, columns], tree)


def _best(pools: list[Hypotheses], count: int) -> Hypotheses:
    """The best of several pools. In a tie the earlier pool wins."""
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *pools)
    return _take(pool, lax.top_k(pool.scores, count)[1])


def _extend(
    scores: Float[Array, "batch beam"], logits: Float[Array, "batch beam words"], width: int
) -> tuple[Float[Array, "batch width"], Int[Array, "batch width"], Int[Array, "batch width"]]:
    """The best continuations: their scores, the hypotheses they continue and their tokens.

    The best overall are among each hypothesis's own best, so only those are normalised.
    """
    batch, beam, words = logits.shape
    own = min(width, words)
    best, tokens = lax.top_k(_without_specials(logits).reshape(batch * beam, words), own)
    base = scores - jax.nn.logsumexp(logits, axis=2)
    totals = (best.reshape(batch, beam, own) + base[..., None]).reshape(batch, -1)
    spare = ((0, 0), (0, max(0, width - beam * own)))
    totals, chosen = lax.top_k(jnp.pad(totals, spare, constant_values=-jnp.inf), width)
    tokens = _take(jnp.pad(tokens.reshape(batch, -1), spare), chosen)
    return totals, jnp.minimum(chosen // own, beam - 1), tokens


def beam_search(
    step: Step,
    state: Any,
    batch: int,
    max_length: int,
    width: int,
    length_penalty: float = 0.0,
    n_best: int = 1,
) -> Hypotheses:
    """The `n_best` hypotheses by log-probability / length ** length_penalty, EOS included.

    A hypothesis that ends leaves the beam. The search stops once none in the beam can still enter
    its image's n best. Unfinished hypotheses fill the places that finished ones leave empty.
    """

    def advance(loop: tuple) -> tuple:
        t, alive, last, finished, state = loop
        logits, state = step(state, last)
        scores, parents, last = _extend(alive.scores, logits, width)
        tokens = _take(alive.tokens, parents).at[:, :, t].set(last)
        ending = jnp.where(last == EOS, scores / (t + 1.0) ** length_penalty, -jnp.inf)
        finished = _best([finished, Hypotheses(tokens, ending)], n_best)
        alive = Hypotheses(tokens, jnp.where(last == EOS, -jnp.inf, scores))
        return t + 1, alive, last, finished, _take(state, parents)

    def at_full_length(alive: Hypotheses) -> Array:
        """No continuation scores more: log-probabilities only fall, and lengths only grow."""
        return alive.scores / max_length**length_penalty

    def undecided(loop: tuple) -> Array:
        t, alive, _, finished, _ = loop
        can_win = at_full_length(alive).max(axis=1) > finished.scores[:, -1]
        return (t < max_length) & can_win.any()

    def blank(count: int, score: float) -> Hypotheses:
        tokens = jnp.full((batch, count, max_length), PAD)
        return Hypotheses(tokens, jnp.full((batch, count), score, jnp.float32))

    first = advance((0, blank(1, 0.0), jnp.full((batch, 1), BOS), blank(n_best, -jnp.inf), state))
    _, alive, _, finished, _ = lax.while_loop(undecided, advance, first)
    unfinished = _best([Hypotheses(alive.tokens, at_full_length(alive))], n_best)
    found = jnp.isfinite(finished.scores).sum(axis=1, keepdims=True)
    place = jnp.arange(n_best)[None]
    both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), finished, unfinished)
    return _take(both, jnp.where(place < found, place, n_best + place - found))
