"""A search's cache of keys and values, which can stay in place when hypotheses change places.

Each hypothesis writes a step into its own column of the beam. It remembers the columns in which its
earlier steps were written, so a beam search reorders those few integers and not the whole cache.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.kernels.top_k import IMPOSSIBLE

Entries = Float[Array, "batch beam length entry"]  # a key and then a value
Origins = Int[Array, "batch beam length"]  # the column that holds each step of each hypothesis
Queries = Float[Array, "batch beam heads width"]
Steps = Float[Array, "batch beam steps groups width"]  # keys or values, one for a group of heads
Scores = Float[Array, "batch beam steps heads"]

_STEPS_AT_ONCE = 8


class InPlace(NamedTuple):
    """The part of a search's state that mmcap's searches do not reorder."""

    arrays: Any


def is_cache(part: Any) -> bool:
    return isinstance(part, InPlace)


def has_cache(state: Any) -> bool:
    return any(map(is_cache, jax.tree.leaves(state, is_cache)))


def without_caches(state: Any) -> Any:
    return jax.tree.map(lambda x: InPlace(None) if is_cache(x) else x, state, is_leaf=is_cache)


def with_caches(state: Any, other: Any) -> Any:
    """The state, with the caches of another."""
    return jax.tree.map(lambda x, y: y if is_cache(x) else x, state, other, is_leaf=is_cache)


def in_place(caches: list[Float[Array, "batch length entry"]]) -> tuple[InPlace, Array]:
    """A search's first state for these empty caches, which `opened` reads."""
    return InPlace(caches), jnp.zeros(caches[0].shape[:2], jnp.int32)


def opened(state: Any, position: Int[Array, " batch"]) -> tuple[list[Entries], Origins | None]:
    """Each layer's cache, and the origins of its steps if it stays in place."""
    if not is_cache(state[0]):
        return list(state), None
    caches, origins = state
    _, beam, length = origins.shape
    is_earlier = jnp.arange(length)[None, None] < position[:, None, None]
    return list(caches.arrays), jnp.where(is_earlier, origins, jnp.arange(beam)[None, :, None])


def closed(caches: list[Entries], origins: Origins | None) -> Any:
    """The state that `opened` reads."""
    return caches if origins is None else (InPlace(caches), origins)


class Attended(NamedTuple):
    """Attention over some of the keys, which more can join (Milakov and Gimelshein, 2018)."""

    highest: Float[Array, "batch beam heads"]  # of the scores
    odds: Float[Array, "batch beam heads"]  # the sum of exp(score - highest)
    values: Queries  # their sum, weighted by those odds


def _scores(queries: Queries, keys: Steps) -> Scores:
    """Where each head has its own keys, a matmul would have one row, and be slow."""
    if keys.shape[3] == queries.shape[2]:
        return (queries[:, :, None] * keys).sum(axis=4)
    grouped = queries.reshape(*keys.shape[:2], keys.shape[3], -1, keys.shape[4])
    return jnp.einsum("bkghw,bksgw->bksgh", grouped, keys).reshape(*keys.shape[:3], -1)


def _mixed(odds: Scores, values: Steps) -> Queries:
    if values.shape[3] == odds.shape[3]:
        return (odds[..., None] * values).sum(axis=2)
    mixed = jnp.einsum("bksgh,bksgw->bkghw", odds.reshape(*values.shape[:4], -1), values)
    return mixed.reshape(*values.shape[:2], -1, values.shape[4])


def _joined(before: Attended, scores: Scores, values: Steps) -> Attended:
    highest = jnp.maximum(before.highest, scores.max(axis=2))
    odds, kept = jnp.exp(scores - highest[:, :, None]), jnp.exp(before.highest - highest)
    mixed = before.values * kept[..., None] + _mixed(odds, values)
    return Attended(highest, before.odds * kept + odds.sum(axis=2), mixed)


def attend_to_cache(
    cache: Entries,
    origins: Origins | None,
    position: Int[Array, " batch"],
    queries: Queries,
    new: Float[Array, "batch beam entry"],
    bias: Float[Array, "batch length heads"] | None = None,
    prefix: Attended | None = None,
) -> tuple[Queries, Entries]:
    """Store each hypothesis's key and value, and attend to all its steps and to any prefix.

    A CPU reads a few steps at a time, so that they stay in its cache, and skips the empty ones.
    """
    (batch, beam, _, width), length = queries.shape, cache.shape[2]
    cache = cache.at[jnp.arange(batch), :, position].set(new)
    rows = jnp.arange(batch)[:, None, None]

    def join(before: Attended, cache: Entries, steps: Int[Array, " steps"]) -> Attended:
        within = jnp.minimum(steps, length - 1)
        columns = jnp.arange(beam)[None, :, None] if origins is None else origins[..., within]
        # Two gathers copy less than one whose result is then split.
        halves, shape = cache.reshape(batch, beam, length, 2, -1), (*steps.shape, -1, width)
        keys, values = (
            halves[rows, columns, within[None, None], half].reshape(batch, beam, *shape)
            for half in (0, 1)
        )
        scores = _scores(queries, keys)
        if bias is not None:
            scores += bias[:, within][:, None]
        is_written = (steps[None] <= position[:, None])[:, None, :, None]
        return _joined(before, jnp.where(is_written, scores, IMPOSSIBLE), values)

    def at_once(start: Attended, cache: Entries) -> Attended:
        return join(start, cache, jnp.arange(length))

    def in_blocks(start: Attended, cache: Entries) -> Attended:
        def block(number: Array, before: Attended) -> Attended:
            return join(before, cache, number * _STEPS_AT_ONCE + jnp.arange(_STEPS_AT_ONCE))

        return lax.fori_loop(0, position.max() // _STEPS_AT_ONCE + 1, block, start)

    if prefix is None:
        zeros = jnp.zeros(queries.shape[:3])
        prefix = Attended(zeros + IMPOSSIBLE, zeros, jnp.zeros(queries.shape))
    if origins is None:  # a user may differentiate a step, which a while loop would prevent
        found = at_once(prefix, cache)
    else:
        found = lax.platform_dependent(prefix, cache, cpu=in_blocks, default=at_once)
    return found.values / found.odds[..., None], cache
