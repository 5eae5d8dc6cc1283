"""A search's cache of keys and values, which can stay in place when hypotheses change places.

Each hypothesis writes a step into its own column of the beam. It remembers the columns in which its
earlier steps were written, so a beam search reorders those few integers and not the whole cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Entries = Float[Array, "batch beam length width"]
Origins = Int[Array, "batch beam length"]  # the column that holds each step of each hypothesis

_STEPS_AT_ONCE, _MOST_BRANCHES = 16, 4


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


def in_place(caches: list[Float[Array, "batch length width"]]) -> tuple[InPlace, Array]:
    """A search's first state for these empty caches, which `opened` reads."""
    return InPlace(caches), jnp.zeros(caches[0].shape[:2], jnp.int32)


def own_columns(entries: Entries) -> Origins:
    """The origins of hypotheses that have written all their steps themselves."""
    return jnp.broadcast_to(jnp.arange(entries.shape[1])[None, :, None], entries.shape[:3])


def opened(state: Any, position: Int[Array, " batch"]) -> tuple[list[Entries], Origins, bool]:
    """Each layer's cache, the origins of its steps, and whether this state stays in place."""
    stays = is_cache(state[0])
    caches = list(state[0].arrays if stays else state)
    origins = own_columns(caches[0])
    if stays:
        is_earlier = jnp.arange(origins.shape[2])[None, None] < position[:, None, None]
        origins = jnp.where(is_earlier, state[1], origins)
    return caches, origins, stays


def write_step(
    entries: Entries, new: Float[Array, "batch beam width"], position: Int[Array, " batch"]
) -> Entries:
    return entries.at[jnp.arange(new.shape[0]), :, position].set(new)


def on_written_steps(
    function: Callable[[Array, Array], Array],
    entries: Entries,
    origins: Origins,
    position: Int[Array, " batch"],
) -> Array:
    """Call the function on each hypothesis's keys and values, the two halves of its entries.

    Each has the shape (batch, beam, steps, width / 2).
    The steps include all up to `position`. A CPU leaves out most of those that are still empty.
    """
    rows, length = jnp.arange(origins.shape[0])[:, None, None], origins.shape[2]

    def on_first(steps: int, entries: Array) -> Array:
        written = (rows, origins[..., :steps], jnp.arange(steps)[None, None])
        # Two gathers copy less than one whose result is then split.
        halves = entries.reshape(*entries.shape[:3], 2, -1)
        return function(halves[*written, 0], halves[*written, 1])

    def on_fewest(entries: Array) -> Array:
        sizes = [*range(_STEPS_AT_ONCE, length, _STEPS_AT_ONCE)][: _MOST_BRANCHES - 1]
        branches = [partial(on_first, steps) for steps in [*sizes, length]]
        return lax.switch(position.max() // _STEPS_AT_ONCE, branches, entries)

    return lax.platform_dependent(entries, cpu=on_fewest, default=partial(on_first, length))
