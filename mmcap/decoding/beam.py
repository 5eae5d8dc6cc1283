"""Beam search, plain, diverse, or with required words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mmcap.decoding.constraints import needed_after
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
from mmcap.kernels.cache import has_cache
from mmcap.kernels.top_k import Logits, Offsets, Top, top_k


class _BeamState(NamedTuple):
    position: Int[Array, " batch"]
    alive: Hypotheses  # scored by log-probability
    last: Int[Array, "batch beam"]
    finished: list[Hypotheses]  # those of each group, scored with the length penalty
    carried: Carried


def _joined(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *trees)


def _best(pool: Hypotheses, count: int) -> Hypotheses:
    """In a tie, the earlier hypothesis wins."""
    _, columns = lax.top_k(pool.scores, count)
    return take(pool, columns)


def _by_group(pool: Hypotheses, groups: int) -> list[Hypotheses]:
    parts = (jnp.split(x, groups, axis=1) for x in pool)
    return [Hypotheses(*pair) for pair in zip(*parts, strict=True)]


def _diverse(problem: Problem, logits: Logits, offsets: Offsets) -> Top:
    """Each group extends its own hypotheses, and avoids the tokens of the groups before it.

    This is the search of Vijayakumar et al. (2016). The penalty changes no hypothesis's score.
    """
    options, rows = problem.options, jnp.arange(logits.shape[0])[:, None]
    width, tops = options.beam // options.groups, []
    uses = jnp.zeros((logits.shape[0], logits.shape[2]))
    for group in range(options.groups):
        first = 0 if logits.shape[1] == 1 else group * width  # all groups begin with BOS alone
        own, penalty = slice(first, first + width), jnp.asarray(options.diversity) * uses
        top = top_k(logits[:, own] - penalty[:, None], offsets[:, own], width, problem.special)
        tops.append(Top(top.scores + penalty[rows, top.tokens], top.parents + first, top.tokens))
        uses = uses.at[rows, top.tokens].add(1)  # a group that is done adds only padding
    return _joined(tops)


def _in_banks(problem: Problem, logits: Logits, offsets: Offsets, state: Array) -> Top:
    """Keep a whole beam for each number of required tokens that are still missing.

    This is the grid beam search of Hokamp and Liu (2017). In a single beam, the hypotheses that put
    the required words off would crowd out the others.
    """
    wording, beam = problem.automata[0], problem.options.beam
    banks = jnp.minimum(needed_after(wording, state, logits.shape[2]), wording.longest)
    return _joined(
        [
            top_k(jnp.where(banks == bank, logits, -jnp.inf), offsets, beam, problem.special)
            for bank in range(wording.longest + 1)
        ]
    )


def _continuations(problem: Problem, logits: Logits, offsets: Offsets, carried: Carried) -> Top:
    if problem.options.groups > 1:
        return _diverse(problem, logits, offsets)
    if problem.options.require is not None:
        return _in_banks(problem, logits, offsets, carried.automata[0])
    return top_k(logits, offsets, problem.options.beam, problem.special)


def _without_repeats(pool: Hypotheses) -> Hypotheses:
    """Two groups can arrive at the same caption."""
    same = (pool.tokens[:, :, None] == pool.tokens[:, None]).all(axis=3)
    repeated = jnp.tril(same & jnp.isfinite(pool.scores)[:, None], -1).any(axis=2)
    return Hypotheses(pool.tokens, jnp.where(repeated, -jnp.inf, pool.scores))


def beam_search(problem: Problem, carried: Carried) -> Hypotheses:
    """A hypothesis that ends leaves the beam.

    An image is done once no hypothesis can still enter its group's best. Unfinished hypotheses fill
    the places that finished ones leave empty.
    """
    options, special, n_best = problem.options, problem.special, problem.options.hypotheses
    groups, kept = options.groups, -(-n_best // options.groups)

    def advance(state: _BeamState, rows: Rows) -> _BeamState:
        prefix = Prefix(state.alive.tokens, state.position, rows)
        logits, normaliser, carried = problem.predict(state.carried, state.last, prefix)
        top = _continuations(problem, logits, state.alive.scores - normaliser, carried)
        tokens = append(take(state.alive.tokens, top.parents), state.position, top.tokens)
        ends, length = top.tokens == special.eos, state.position[:, None] + 1.0
        ending = jnp.where(ends, top.scores / length**options.length_penalty, -jnp.inf)
        pairs = zip(state.finished, _by_group(Hypotheses(tokens, ending), groups), strict=True)
        finished = [_best(_joined(pair), kept) for pair in pairs]
        alive = Hypotheses(tokens, jnp.where(ends, -jnp.inf, top.scores))
        position = state.position + 1
        # A group that is done must not go on just because other images do.
        if groups > 1 or options.early_stopping:
            width = top.tokens.shape[1] // groups
            goes_on = jnp.repeat(can_win(alive, finished, position), width, axis=1)
            alive = Hypotheses(tokens, jnp.where(goes_on, alive.scores, -jnp.inf))
        return _BeamState(position, alive, top.tokens, finished, take(carried, top.parents))

    def upper_bound(alive: Hypotheses) -> Float[Array, "batch beam"]:
        """No continuation scores more, since log-probabilities only fall and lengths only grow."""
        return alive.scores / float(options.max_length) ** options.length_penalty

    def can_win(
        alive: Hypotheses, finished: list[Hypotheses], position: Int[Array, " batch"]
    ) -> Bool[Array, "batch groups"]:
        hopes = upper_bound(alive)
        if options.early_stopping:  # as if EOS came next, and were certain
            length = jnp.minimum(position[:, None] + 1.0, options.max_length)
            hopes = alive.scores / length**options.length_penalty
        pairs = zip(jnp.split(hopes, groups, axis=1), finished, strict=True)
        return jnp.stack([own.max(axis=1) > best.scores[:, -1] for own, best in pairs], 1)

    def running(state: _BeamState) -> Array:
        has_room = state.position < options.max_length
        return has_room & can_win(state.alive, state.finished, state.position).any(axis=1)

    def best_of(pool: Hypotheses) -> Hypotheses:
        return _best(_without_repeats(pool) if groups > 1 else pool, n_best)

    batch = jax.tree.leaves(carried)[0].shape[0]
    start = _BeamState(
        position=jnp.zeros((batch,), jnp.int32),
        alive=problem.blank(batch, 1, 0.0),
        last=jnp.full((batch, 1), special.bos, jnp.int32),
        finished=[problem.blank(batch, kept, -jnp.inf)] * groups,
        carried=carried,
    )
    if has_cache(carried):
        # With the whole beam from the start, the first step is like every other.
        banks = 1 if options.require is None else problem.automata[0].longest + 1
        width = options.beam * banks
        firsts = jnp.zeros((batch, width), jnp.int32)
        alive, last, carried = take((start.alive, start.last, carried), firsts)
        leads_group = jnp.arange(width)[None] % (width // groups) == 0
        scores = jnp.where(leads_group, alive.scores, -jnp.inf)
        start = start._replace(alive=Hypotheses(alive.tokens, scores), last=last, carried=carried)
    end = run_until_done(advance, running, start, problem.slots)
    finished = best_of(_joined(end.finished))
    unfinished = best_of(Hypotheses(end.alive.tokens, upper_bound(end.alive)))
    found = jnp.isfinite(finished.scores).sum(axis=1, keepdims=True)
    place = jnp.arange(n_best)[None]
    columns = jnp.where(place < found, place, n_best + place - found)
    return take(_joined([finished, unfinished]), columns)
