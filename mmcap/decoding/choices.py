"""Narrowing down a hypothesis's next token: blocking repeats, and drawing one at random."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.kernels.matmul import IMPOSSIBLE, WORD_BLOCK
from mmcap.kernels.top_k import Logits, in_blocks, without_specials
from mmcap.text.vocabulary import PAD


def without_repeats(
    logits: Logits, tokens: Int[Array, "batch beam length"], t: Int[Array, " batch"], n: int
) -> Logits:
    """Rule out each token that would repeat an n-gram of the first t. With n = 0, none."""
    if not 0 < n <= tokens.shape[2]:
        return logits
    place, t = jnp.arange(tokens.shape[2])[None, None], t[:, None, None]
    follows = (place >= n - 1) & (place < t)  # the places after the same n - 1 tokens as t is
    for back in range(1, n):
        recent = jnp.where(place == t - back, tokens, 0).sum(axis=2, keepdims=True)
        follows &= jnp.roll(tokens, back, axis=2) == recent
    banned = jnp.where(follows, tokens, PAD)
    return jnp.put_along_axis(logits, banned, IMPOSSIBLE, axis=2, inplace=False)


def _pick(
    odds: Float[Array, "batch beam choices"], draws: Float[Array, "batch beam"]
) -> Int[Array, "batch beam"]:
    reached = odds.cumsum(axis=2)
    return jnp.argmax((reached >= draws[..., None] * reached[..., -1:]) & (odds > 0), axis=2)


def draw(
    logits: Logits, draws: Float[Array, "batch beam 2"], temperature: float, top_k: int | None
) -> Int[Array, "batch beam"]:
    """Sample from softmax(logits / temperature) over the `top_k` tokens that are not special.

    One uniform draw picks a block of words and one a word in it, where Gumbel noise would need
    a draw for every word.
    """
    logits = without_specials(logits, jnp.arange(logits.shape[2])[None, None])
    if top_k is not None and top_k < logits.shape[2]:
        # Slicing off the last in place of `min` would make XLA sort the whole vocabulary.
        lowest = lax.top_k(logits, top_k)[0].min(axis=2, keepdims=True)
        logits = jnp.where(logits < lowest, -jnp.inf, logits)
    odds = jnp.exp(in_blocks(logits - logits.max(axis=2, keepdims=True)) / temperature)
    block = _pick(odds.sum(axis=3), draws[..., 0])
    within = jnp.take_along_axis(odds, block[..., None, None], axis=2)[:, :, 0]
    return block * WORD_BLOCK + _pick(within, draws[..., 1])
