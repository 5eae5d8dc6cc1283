"""The best continuations of an image's hypotheses, without sorting through the vocabulary."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.text.vocabulary import SpecialTokens

IMPOSSIBLE = -1e30  # the logit of what must not be chosen; -inf could turn to NaN in a matmul
WORD_BLOCK = 64  # logits are read in blocks of this many words, so they are padded to it

Logits = Float[Array, "batch beam words"]
Offsets = Float[Array, "batch beam"]


class Top(NamedTuple):
    """The best continuations: their scores, the hypotheses that they extend, and their tokens."""

    scores: Float[Array, "batch k"]
    parents: Int[Array, "batch k"]
    tokens: Int[Array, "batch k"]


def without_specials(values: Array, tokens: Array, special: SpecialTokens) -> Array:
    for token in special.never_written:
        values = jnp.where(tokens == token, -jnp.inf, values)
    return values


def _result(best: Array, parents: Array, tokens: Array, special: SpecialTokens) -> Top:
    """Where there are too few continuations, the rest are padding and score -inf."""
    real = best > IMPOSSIBLE / 2
    return Top(
        jnp.where(real, best, -jnp.inf),
        jnp.where(real, parents, 0),
        jnp.where(real, tokens, special.pad),
    )


def _padded(x: Array, size: int) -> Array:
    spare = [(0, 0)] * (x.ndim - 1) + [(0, max(0, size - x.shape[-1]))]
    return jnp.pad(x, spare, constant_values=-jnp.inf)


def in_blocks(logits: Logits, size: int = WORD_BLOCK) -> Float[Array, "batch beam blocks block"]:
    count = -(-logits.shape[2] // size)
    return _padded(logits, count * size).reshape(*logits.shape[:2], count, size)


def _block_size(words: int) -> int:
    """Padding would copy the logits, so a size that needs none is best."""
    sizes = range(WORD_BLOCK, 2 * WORD_BLOCK)
    return next((size for size in sizes if words % size == 0), WORD_BLOCK)


def plain_top_k(logits: Logits, offsets: Offsets, k: int, special: SpecialTokens) -> Top:
    """The k largest logits plus their hypothesis's offset, with their hypotheses and tokens.

    No special token is among them. This is the definition that `top_k` is held to.
    """
    batch, beam, words = logits.shape
    totals = without_specials(logits + offsets[..., None], jnp.arange(words)[None, None], special)
    best, place = lax.top_k(_padded(totals.reshape(batch, beam * words), k), k)
    return _result(best, place // words, place % words, special)


def top_k(logits: Logits, offsets: Offsets, k: int, special: SpecialTokens) -> Top:
    """The k best lie in the k blocks of words with the highest maxima, and maxima are cheap."""
    blocks = in_blocks(logits, _block_size(logits.shape[2]))
    batch, beam, count, size = blocks.shape
    if beam * count <= k:
        return plain_top_k(logits, offsets, k, special)
    within, rows = jnp.arange(size)[None, None], jnp.arange(batch)[:, None]
    maxima = blocks.max(axis=3)
    for number in {token // size for token in special.never_written}:
        allowed = without_specials(blocks[:, :, number], number * size + within, special)
        maxima = maxima.at[:, :, number].set(allowed.max(axis=2))
    maxima += offsets[..., None]
    parents, block = jnp.divmod(lax.top_k(maxima.reshape(batch, beam * count), k)[1], count)
    tokens = block[..., None] * size + within
    totals = blocks[rows, parents, block] + offsets[rows, parents][..., None]
    best, place = lax.top_k(without_specials(totals, tokens, special).reshape(batch, k * size), k)
    chosen, word = jnp.divmod(place, size)
    return _result(best, parents[rows, chosen], tokens[rows, chosen, word], special)
