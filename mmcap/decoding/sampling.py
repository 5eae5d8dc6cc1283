"""Greedy search and sampling, in which no hypothesis branches, and minimum Bayes risk."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mmcap.config.decoding import DecodeOptions
from mmcap.decoding.loop import (
    Carried,
    Hypotheses,
    Prefix,
    Problem,
    Rows,
    append,
    run_until_done,
    take,
)
from mmcap.io.errors import MmcapError
from mmcap.kernels.top_k import IMPOSSIBLE, WORD_BLOCK, Logits, in_blocks, top_k, without_specials
from mmcap.text.vocabulary import SpecialTokens

Draws = Float[Array, "batch samples length 2"]


class _PathState(NamedTuple):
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


def greedy_search(problem: Problem, carried: Carried) -> Hypotheses:
    def likeliest(logits: Array, prefix: Prefix) -> Array:
        return top_k(logits, jnp.zeros(logits.shape[:2]), 1, problem.special).tokens

    tokens, log_probs = _follow_paths(problem, carried, likeliest)
    is_word = (tokens != problem.special.pad) & (tokens != problem.special.eos)
    lengths = jnp.minimum(is_word.sum(axis=2) + 1.0, problem.options.max_length)
    return Hypotheses(tokens, log_probs / lengths**problem.options.length_penalty)


def draws_shape(options: DecodeOptions) -> tuple[int, int, int]:
    """The uniform numbers that one image needs."""
    return options.mbr or options.hypotheses, options.max_length, 2


def seeded_draws(options: DecodeOptions, index: Int[Array, " batch"]) -> Draws:
    """Uniform numbers that depend only on the seed and on each image's index."""
    key = jax.random.key(options.seed, impl="threefry2x32")  # type: ignore[arg-type]

    def own(image: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, image), draws_shape(options))

    return jax.vmap(own)(index)


def _pick(
    odds: Float[Array, "batch beam choices"], draws: Float[Array, "batch beam"]
) -> Int[Array, "batch beam"]:
    reached = odds.cumsum(axis=2)
    return jnp.argmax((reached >= draws[..., None] * reached[..., -1:]) & (odds > 0), axis=2)


def draw(
    logits: Logits, draws: Float[Array, "batch beam 2"], temperature: Any, special: SpecialTokens
) -> Int[Array, "batch beam"]:
    """Sample from softmax(logits / temperature) over the tokens that may be written.

    One uniform number picks a block of words and the other a word in that block, whereas Gumbel
    noise would need a random number for every word.
    """
    logits = without_specials(logits, jnp.arange(logits.shape[2])[None, None], special)
    logits = jnp.where(logits > IMPOSSIBLE / 2, logits, -jnp.inf)  # at any temperature
    odds = jnp.exp(in_blocks(logits - logits.max(axis=2, keepdims=True)) / temperature)
    block = _pick(odds.sum(axis=3), draws[..., 0])
    within = jnp.take_along_axis(odds, block[..., None, None], axis=2)[:, :, 0]
    token = block * WORD_BLOCK + _pick(within, draws[..., 1])
    return jnp.where(logits.max(axis=2) > -jnp.inf, token, special.pad)


_ORDERS = 4


def _equal_grams(
    first: Int[Array, " length"], second: Int[Array, " length"], special: SpecialTokens
) -> Bool[Array, "orders length length"]:
    """For each n, whether the n-grams that begin at two places are the same."""
    is_word = (first != special.pad) & (first != special.eos)
    equal = [(first[:, None] == second[None]) & is_word[:, None]]
    for _ in range(1, _ORDERS):
        equal.append(equal[0] & jnp.pad(equal[-1][1:, 1:], (0, 1)))
    return jnp.stack(equal)


def agreement(
    samples: Int[Array, "samples length"], special: SpecialTokens
) -> Float[Array, " samples"]:
    """Each sample's mean similarity to the others.

    The similarity of two is the F1 of their shared n-grams of tokens, averaged over n from 1 to 4.
    """
    count = samples.shape[0]
    words = ((samples != special.pad) & (samples != special.eos)).sum(axis=1)
    grams = jnp.maximum(0, words[:, None] - jnp.arange(_ORDERS)[None])

    def mean_similarity(number: Array) -> Array:
        own = samples[number]
        earlier = jnp.tril(_equal_grams(own, own, special), -1).sum(axis=2)
        there = jax.vmap(lambda other: _equal_grams(own, other, special).sum(axis=2))(samples)
        # The k-th occurrence of an n-gram is shared if the other sample has at least k.
        shared = (earlier[None] < there).sum(axis=2)
        f1 = 2 * shared / jnp.maximum(1, grams[number][None] + grams)
        return f1.mean(axis=1).at[number].set(0).sum() / (count - 1)

    return lax.map(mean_similarity, jnp.arange(count))


def sample(problem: Problem, carried: Carried, index: Array, draws: Any) -> Hypotheses:
    """Draw each image's samples. With `mbr`, keep those that agree most with the others."""
    options, special = problem.options, problem.special
    draws = seeded_draws(options, index) if draws is None else jnp.asarray(draws)
    if draws.shape != (needed := (*index.shape, *draws_shape(options))):
        raise MmcapError(f"draws must have the shape {needed}, not {draws.shape}.")
    batch, count, length, _ = draws.shape

    def drawn(logits: Array, prefix: Prefix) -> Array:
        own = draws[jnp.arange(batch)[prefix.rows], :, jnp.minimum(prefix.position, length - 1)]
        return draw(logits, own, options.temperature, special)

    carried = jax.tree.map(lambda x: jnp.repeat(x, count, axis=1), carried)
    samples = _follow_paths(problem, carried, drawn)
    if options.mbr is None:
        return samples
    merits = lax.map(partial(agreement, special=special), samples.tokens)
    return take(samples, lax.top_k(merits, options.hypotheses)[1])
