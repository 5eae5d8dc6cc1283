"""The loop of every search, which advances the images of a batch until all are done."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mmcap.decoding.processors import Rows

S = TypeVar("S", bound=Any)  # a search's state: arrays with a row for each image, and `position`

_ALL = slice(None)


class Slots(NamedTuple):
    """How many images advance at a time."""

    size: int
    padding: Array | bool = False  # for each row, whether nobody will read its result
    tail: int | None = None  # a smaller size for the last images, once half the slots are empty


class _Turn(NamedTuple):
    everything: Any  # the state of all images
    rows: Array  # the images that advance next
    chosen: Any  # their state
    waiting: Array  # False for those that only fill a slot


def _in_turns(
    advance: Callable[[S, Rows], S], waits: Callable[[S], Array], state: S, size: int, left: int
) -> S:
    """Advance `size` images at a time, those furthest behind, until at most `left` still wait."""
    batch = state.position.shape[0]
    if size >= batch:
        return lax.while_loop(lambda x: waits(x).sum() > left, lambda x: advance(x, _ALL), state)

    # The next rows are chosen at the end of a turn. At its start, XLA would fuse the gather into
    # the step's kernels, and could then not vectorise them.
    def choose(state: S) -> _Turn:
        waiting = waits(state)
        _, rows = lax.top_k(jnp.where(waiting, -state.position, -jnp.inf), size)
        return _Turn(state, rows, jax.tree.map(lambda x: x[rows], state), waiting[rows])

    def take(turn: _Turn) -> _Turn:
        # A place past the end is dropped.
        places = jnp.where(turn.waiting, turn.rows, batch)
        advanced = advance(turn.chosen, turn.rows)
        return choose(
            jax.tree.map(
                lambda x, new: x.at[places].set(new, mode="drop"), turn.everything, advanced
            )
        )

    return lax.while_loop(lambda turn: turn.waiting.sum() > left, take, choose(state)).everything


def run_until_done(
    advance: Callable[[S, Rows], S], running: Callable[[S], Array], state: S, slots: Slots | None
) -> S:
    """Advance the images until none is `running`.

    The first step runs before the loop, so it may change the structure and shapes of the state.
    With `slots`, each later turn advances only that many running images. The shapes stay fixed,
    and yet an image that is done costs no more arithmetic.
    """
    state = advance(state, _ALL)
    if slots is None:
        return lax.while_loop(lambda x: running(x).any(), lambda x: advance(x, _ALL), state)

    def waits(state: S) -> Array:
        return running(state) & ~jnp.asarray(slots.padding)

    if slots.tail is None:
        return _in_turns(advance, waits, state, slots.size, 0)
    half = min(slots.size, state.position.shape[0]) // 2
    state = _in_turns(advance, waits, state, slots.size, half)
    return _in_turns(advance, waits, state, slots.tail, 0)
