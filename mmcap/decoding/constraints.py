"""Following automata during a search, to rule out the tokens that would break a constraint."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Int

from mmcap.base.errors import MmcapError
from mmcap.decoding.automata import NEVER, Automaton, whole_characters, wording
from mmcap.decoding.options import DecodeOptions
from mmcap.text.subwords import Subwords
from mmcap.text.vocabulary import Vocabulary

States = list[Int[Array, "batch beam"]]  # each hypothesis's state in each automaton


def _phrases(text: str | None) -> tuple[str, ...]:
    return () if text is None else tuple(map(str.strip, text.split(",")))


def automata_for(options: DecodeOptions, vocabulary: Vocabulary | None) -> list[Automaton]:
    """The automata that the options ask for. That of the wording comes first."""
    automata = []
    if options.has_wording:
        if vocabulary is None:
            raise MmcapError("prefix, require and forbid are text, so pass the `vocabulary` too.")
        required, forbidden = _phrases(options.require), _phrases(options.forbid)
        automata.append(wording(vocabulary, options.prefix, required, forbidden))
        if (shortest := automata[0].shortest) > NEVER:
            raise MmcapError(
                "no caption can have all the words of --require. They clash with --forbid, or the "
                "model's subwords lack one of their letters."
            )
        if shortest > options.max_length:
            raise MmcapError(
                f"--prefix and --require need {shortest} tokens, but a caption has at most "
                f"{options.max_length}. Raise --max-length."
            )
    if options.samples and isinstance(vocabulary, Subwords):
        automata.append(whole_characters(vocabulary))
    return automata


def advance_all(automata: Sequence[Automaton], states: States, tokens: Array) -> States:
    pairs = zip(automata, states, strict=True)
    return [jnp.asarray(automaton.following)[state, tokens] for automaton, state in pairs]


def needed_after(automaton: Automaton, state: Array, words: int) -> Int[Array, "batch beam words"]:
    """The further tokens that the constraint needs after each one. Logits may have more columns."""
    spare = words - automaton.needed.shape[1]
    if spare < 0:
        raise MmcapError("the vocabulary has more tokens than the model. Pass the model's own.")
    return jnp.pad(automaton.needed, ((0, 0), (0, spare)), constant_values=NEVER)[state]
