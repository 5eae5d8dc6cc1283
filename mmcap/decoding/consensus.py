"""Minimum Bayes risk decoding: choosing the sample that agrees most with the other samples."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mmcap.text.vocabulary import SpecialTokens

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
