"""What all searches share: the logits processors, the prediction of a token, and the loop."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from mmcap.config.decoding import DecodeOptions
from mmcap.decoding.constraints import Automaton, Worded, needed_after
from mmcap.kernels.cache import has_cache, is_cache, with_caches, without_caches
from mmcap.kernels.matmul import matmul_precision
from mmcap.kernels.top_k import IMPOSSIBLE, Logits, without_specials
from mmcap.text.vocabulary import SpecialTokens

_TRACED = [one.name for one in fields(DecodeOptions) if one.metadata["traced"]]
_STATIC = [one.name for one in fields(DecodeOptions) if not one.metadata["traced"]]


def _flatten(options: DecodeOptions) -> tuple[list[Any], tuple[Any, ...]]:
    leaves = [getattr(options, name) for name in _TRACED]
    if type(options.seed) is int and options.seed >= 2**31:  # jit takes only 32 bits
        leaves[_TRACED.index("seed")] = np.uint32(options.seed % 2**32)
    return leaves, tuple(getattr(options, name) for name in _STATIC)


def _unflatten(static: tuple[Any, ...], leaves: Iterable[Any]) -> DecodeOptions:
    """JAX puts all kinds of objects in the leaves, so this must not run the options' checks."""
    options = object.__new__(DecodeOptions)
    vars(options).update(zip([*_STATIC, *_TRACED], [*static, *leaves], strict=True))
    return options


def _flatten_worded(options: Worded) -> tuple[list[Any], tuple[Any, ...]]:
    (leaves, static), wording = _flatten(options), options.wording
    return [wording.following, wording.needed, *leaves], (wording.longest, *static)


def _unflatten_worded(static: tuple[Any, ...], leaves: Iterable[Any]) -> Worded:
    options, (following, needed, *others) = object.__new__(Worded), leaves
    vars(options).update(vars(_unflatten(static[1:], others)))
    vars(options)["wording"] = Automaton(following, needed, 0, longest=static[0])
    return options


jax.tree_util.register_pytree_node(DecodeOptions, _flatten, _unflatten)
jax.tree_util.register_pytree_node(Worded, _flatten_worded, _unflatten_worded)


Rows = Array | slice  # an index into the batch
_HIGHEST_BIT = 29  # of a float32 that is at most 1


class Prefix(NamedTuple):
    """What a logits processor knows of the hypotheses.

    Attributes:
        tokens: Of shape (rows, hypotheses, max_length): the tokens so far, and then padding.
        position: Of shape (rows,): the number of tokens so far, not counting BOS.
        rows: The images of the batch that these rows belong to. Use it as in `array[rows]`.
    """

    tokens: Int[Array, "batch beam length"]
    position: Int[Array, " batch"]
    rows: Rows


Processor = Callable[[Array, Prefix], Array]


def block_repeats(n: int, logits: Logits, prefix: Prefix) -> Logits:
    """Rule out each token that would complete an n-gram which the hypothesis already has."""
    tokens, now = prefix.tokens, prefix.position[:, None, None]
    place = jnp.arange(tokens.shape[2])[None, None]
    # These are the earlier places that follow the same n - 1 tokens as the next place does.
    same_context = (place >= n - 1) & (place < now)
    for back in range(1, n):
        recent = jnp.where(place == now - back, tokens, 0).sum(axis=2, keepdims=True)
        same_context &= jnp.roll(tokens, back, axis=2) == recent
    banned = jnp.where(same_context, tokens, logits.shape[2])  # an id past the end is dropped
    rows, columns = (jnp.arange(size) for size in tokens.shape[:2])
    return logits.at[rows[:, None, None], columns[None, :, None], banned].set(
        IMPOSSIBLE, mode="drop"
    )


def keep_top_k(k: int, special: SpecialTokens, logits: Logits, prefix: Prefix) -> Logits:
    """Rule out all but the k likeliest tokens that may be written."""
    if k >= logits.shape[2]:
        return logits
    allowed = without_specials(logits, jnp.arange(logits.shape[2])[None, None], special)
    # Slicing off the last value in place of `min` would make XLA sort the whole vocabulary.
    lowest = lax.top_k(allowed, k)[0].min(axis=2, keepdims=True)
    return jnp.where(allowed < lowest, -jnp.inf, logits)


def keep_top_p(
    top_p: Any, temperature: Any, special: SpecialTokens, logits: Logits, prefix: Prefix
) -> Logits:
    """Keep the fewest likeliest tokens whose probabilities at the temperature add up to `top_p`.

    Sorting the vocabulary is slow, so the lowest probability to keep is found one bit at a time.
    Positive floats have the same order as their bits.
    """
    allowed = without_specials(logits, jnp.arange(logits.shape[2])[None, None], special)
    odds = jnp.exp((allowed - allowed.max(axis=2, keepdims=True)) / temperature)
    bits, wanted = odds.view(jnp.int32), top_p * odds.sum(axis=2, keepdims=True)

    def try_bit(number: Array, lowest: Array) -> Array:
        higher = lowest | (1 << (_HIGHEST_BIT - number))
        enough = jnp.where(bits >= higher, odds, 0).sum(axis=2, keepdims=True) >= wanted
        return jnp.where(enough, higher, lowest)

    lowest = lax.fori_loop(0, _HIGHEST_BIT + 1, try_bit, jnp.zeros(wanted.shape, jnp.int32))
    return jnp.where(bits < lowest, -jnp.inf, logits)


def block_early_end(least: int, special: SpecialTokens, logits: Logits, prefix: Prefix) -> Logits:
    """Rule out EOS until a hypothesis has so many tokens."""
    too_short = prefix.position[:, None] < least
    return logits.at[..., special.eos].add(jnp.where(too_short, -jnp.inf, 0))


def processors_for(options: DecodeOptions, special: SpecialTokens) -> list[Processor]:
    """The processors that the options ask for, in the order in which they apply."""
    processors: list[Processor] = []
    if options.min_length:
        processors.append(partial(block_early_end, options.min_length, special))
    if 0 < options.no_repeat <= options.max_length:
        processors.append(partial(block_repeats, options.no_repeat))
    if options.top_k is not None:
        processors.append(partial(keep_top_k, options.top_k, special))
    if options.top_p is not None:
        processors.append(partial(keep_top_p, options.top_p, options.temperature, special))
    return processors


S = TypeVar("S", bound=Any)  # a search's state: arrays with a row for each image, and `position`

_ALL = slice(None)


class Slots(NamedTuple):
    """How many images advance at a time."""

    size: int
    padding: Array | bool = False  # for each row, whether nobody will read its result
    tail: int | None = None  # a smaller size for the last images, once half the slots are empty


class _Turn(NamedTuple):
    everything: Any  # the state of all images, without any caches
    rows: Array  # the image in each slot
    chosen: Any  # their state, with the slots' caches
    waiting: Array  # False for those that only fill a slot


def _furthest_behind(turn: _Turn, waiting: Array) -> tuple[Array, Array]:
    """The slots' next images, and whether each waits. They then all end at about the same time."""
    _, rows = lax.top_k(jnp.where(waiting, -turn.everything.position, -jnp.inf), len(turn.rows))
    return rows, waiting[rows]


def _refilled(turn: _Turn, waiting: Array) -> tuple[Array, Array]:
    """The same, where an image keeps its slot until it is done, so that no cache is copied.

    The next image writes over that cache, and reads no step of it that it has not written.
    """
    stays = turn.waiting & waiting[turn.rows]
    queued = waiting.at[jnp.where(stays, turn.rows, len(waiting))].set(False, mode="drop")
    place = jnp.cumsum(~stays) - 1  # in the queue
    rows = jnp.where(stays, turn.rows, jnp.argsort(~queued, stable=True)[place])
    return rows, stays | (place < queued.sum())


def _in_turns(
    advance: Callable[[S, Rows], S], waits: Callable[[S], Array], state: S, size: int, left: int
) -> S:
    """Advance `size` images at a time, until at most `left` still wait."""
    batch = state.position.shape[0]
    if size >= batch:
        return lax.while_loop(lambda x: waits(x).sum() > left, lambda x: advance(x, _ALL), state)
    next_rows = _refilled if has_cache(state) else _furthest_behind

    # The next rows are chosen at the end of a turn. At its start, XLA would fuse the gather into
    # the step's kernels, and could then not vectorise them.
    def choose(turn: _Turn) -> _Turn:
        rows, waiting = next_rows(turn, waits(turn.everything))
        chosen = with_caches(jax.tree.map(lambda x: x[rows], turn.everything), turn.chosen)
        return _Turn(turn.everything, rows, chosen, waiting)

    def take(turn: _Turn) -> _Turn:
        # A place past the end is dropped.
        places = jnp.where(turn.waiting, turn.rows, batch)
        advanced = advance(turn.chosen, turn.rows)
        everything = jax.tree.map(
            lambda x, new: x.at[places].set(new, mode="drop"),
            turn.everything,
            without_caches(advanced),
        )
        return choose(turn._replace(everything=everything, chosen=advanced))

    firsts = jax.tree.map(lambda x: x[:size], state)
    empty = _Turn(without_caches(state), jnp.arange(size), firsts, jnp.zeros(size, bool))
    return lax.while_loop(lambda turn: turn.waiting.sum() > left, take, choose(empty)).everything


def run_until_done(
    advance: Callable[[S, Rows], S], running: Callable[[S], Array], state: S, slots: Slots | None
) -> S:
    """Advance the images until none is `running`.

    The first step may change the structure and shapes of a state that has no cache.
    With `slots`, each later turn advances only that many running images. The shapes stay fixed,
    and yet an image that is done costs no more arithmetic.
    """
    # A step with a cache takes seconds to compile, so it is not compiled twice.
    if not has_cache(state):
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


Step = Callable[[Any, Array, Array, Rows], tuple[Array, Any]]


class Hypotheses(NamedTuple):
    """The result of a search. A beam's hypotheses come best first.

    Attributes:
        tokens: Of shape (batch, hypotheses, max_length), with padding after EOS.
        scores: Of shape (batch, hypotheses). A search gives log-probability / length **
            length_penalty, and sampling the log-probability. A place with no hypothesis has -inf.
    """

    tokens: Array
    scores: Array


class Carried(NamedTuple):
    """What each hypothesis carries from one step to the next."""

    model: Any
    automata: list[Int[Array, "batch beam"]]  # its state in each


class Problem(NamedTuple):
    """What stays the same during a search."""

    step: Step
    options: DecodeOptions
    special: SpecialTokens
    processors: Sequence[Processor]
    automata: Sequence[Automaton]
    slots: Slots | None
    scored: bool  # False where only the tokens matter, which need no softmax

    def predict(self, before: Carried, last: Array, prefix: Prefix) -> tuple[Array, Array, Carried]:
        """The processed logits, the log of the model's own normaliser, and the next state."""
        with matmul_precision(self.options.precision):
            logits, model = self.step(before.model, last, prefix.position, prefix.rows)
        # A user's step function gives all the logits, even if there is a shortlist.
        logits = logits[..., : self.options.shortlist]
        normaliser = (
            jax.nn.logsumexp(logits, axis=2) if self.scored else jnp.zeros(logits.shape[:2])
        )
        pairs = zip(self.automata, before.automata, strict=True)
        states = [jnp.asarray(automaton.following)[state, last] for automaton, state in pairs]
        room = self.options.max_length - 1 - prefix.position[:, None, None]
        for automaton, state in zip(self.automata, states, strict=True):
            fits = needed_after(automaton, state, logits.shape[2]) <= room
            logits = jnp.where(fits, logits, -jnp.inf)
        for process in self.processors:
            logits = process(logits, prefix)
        return logits, normaliser, Carried(model, states)

    def blank(self, batch: Any, count: int, score: float) -> Hypotheses:
        tokens = jnp.full((batch, count, self.options.max_length), self.special.pad, jnp.int32)
        return Hypotheses(tokens, jnp.full((batch, count), score, jnp.float32))


def append(tokens: Array, position: Int[Array, " batch"], last: Int[Array, "batch beam"]) -> Array:
    here = jnp.arange(tokens.shape[2])[None, None] == position[:, None, None]
    return jnp.where(here, last[..., None], tokens)


def take(tree: Any, columns: Int[Array, "batch chosen"]) -> Any:
    """Choose among each image's hypotheses.

    What stays `InPlace` is not reordered. If it has one hypothesis, that is repeated.
    """
    rows = jnp.arange(columns.shape[0])[:, None]

    def chosen(part: Any) -> Any:
        if not is_cache(part):
            return part[rows, columns]
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*columns.shape, *x.shape[2:])), part)

    return jax.tree.map(chosen, tree, is_leaf=is_cache)
