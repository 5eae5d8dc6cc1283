"""What all the searches share: their hypotheses, and the prediction of the next token."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mmcap.decoding.automata import Automaton
from mmcap.decoding.constraints import States, advance_all, needed_after
from mmcap.decoding.loop import Slots
from mmcap.decoding.options import DecodeOptions
from mmcap.decoding.processors import Prefix, Processor, Rows
from mmcap.kernels.cache import InPlace
from mmcap.kernels.precision import matmul_precision
from mmcap.text.vocabulary import SpecialTokens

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
    automata: States


class Problem(NamedTuple):
    """What stays the same during a search."""

    step: Step
    options: DecodeOptions
    special: SpecialTokens
    processors: Sequence[Processor]
    automata: Sequence[Automaton]
    slots: Slots | None
    scored: bool = True  # False where only the tokens matter, which need no softmax

    def predict(self, before: Carried, last: Array, prefix: Prefix) -> tuple[Array, Array, Carried]:
        """The processed logits, the log of the model's own normaliser, and the next state."""
        with matmul_precision(self.options.precision):
            logits, model = self.step(before.model, last, prefix.position, prefix.rows)
        # A user's step function gives all the logits, even if there is a shortlist.
        logits = logits[..., : self.options.shortlist]
        normaliser = (
            jax.nn.logsumexp(logits, axis=2) if self.scored else jnp.zeros(logits.shape[:2])
        )
        states = advance_all(self.automata, before.automata, last)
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

    What stays `InPlace` is not reordered. After the first step, which has one hypothesis, it is
    repeated to the width of the beam.
    """
    rows = jnp.arange(columns.shape[0])[:, None]

    def chosen(part: Any) -> Any:
        if not isinstance(part, InPlace):
            return part[rows, columns]
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*columns.shape, *x.shape[2:])), part)

    return jax.tree.map(chosen, tree, is_leaf=lambda part: isinstance(part, InPlace))
