"""Constraints on a caption's text, as finite automata that read its tokens.

They are built with NumPy from a vocabulary, and a search then only looks up their tables.
"""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import regex
from jaxtyping import Array, Bool, Int

from mmcap.config.decoding import DecodeOptions
from mmcap.io.errors import MmcapError
from mmcap.text.tokenizer import UNSPACED, lower
from mmcap.text.vocabulary import SpecialTokens, Subwords, Vocabulary

NEVER = 30_000  # more tokens than any caption has
_MOST_ENTRIES = 30_000_000  # of an automaton's tables
_FEWEST_STATES = 32  # that `with_tables` pads to. A few words need no more.
_NOT_A_WORD = regex.compile(r"[^\p{L}\p{M}\p{N}\u200c\u200d]+")
_OTHER_LETTER = "\u0300"  # stands for a byte of a character that has no token

Table = Int[np.ndarray, "_states tokens"]


class Automaton(NamedTuple):
    """It starts in state 0.

    Attributes:
        following: The state after each token.
        needed: The fewest further tokens that the constraint needs after each token, or NEVER.
        shortest: The fewest tokens of a caption that meets the constraint, EOS aside.
        longest: The tokens that the required words take, which a beam search makes room for.
    """

    following: Table
    needed: Table
    shortest: int
    longest: int = 0


def _automaton(
    following: Table, accepts: Bool[np.ndarray, " states"], special: SpecialTokens
) -> Automaton:
    """Count the tokens to an accepting state. In `following`, -1 rules a token out."""
    allowed = following >= 0
    allowed[:, list(special)] = False
    successors = [np.unique(row[own]) for row, own in zip(following, allowed, strict=True)]
    distance, before = np.where(accepts, 0, NEVER), np.full(len(accepts), NEVER)
    while (distance < before).any():
        before = distance
        nearest = [before[states].min(initial=NEVER) for states in successors]
        distance = np.minimum(before, np.add(nearest, 1))
    needed = np.where(allowed, distance[following], NEVER).astype(np.int16)
    needed[:, special.eos] = np.where(accepts, 0, NEVER)
    staying = np.arange(len(following))[:, None]
    following = np.where(allowed, following, staying).astype(np.int32)
    return Automaton(following, needed, int(distance[0]))


@lru_cache(4)
def whole_characters(vocabulary: Subwords) -> Automaton:
    """The tokens' bytes must add up to valid UTF-8 (RFC 3629)."""
    # State n, from 1 to 3, waits for n more bytes. The others allow fewer values for the next one.
    rules = [
        (0, 0x00, 0x7F, 0),
        (0, 0xC2, 0xDF, 1),
        (0, 0xE1, 0xEF, 2),
        (0, 0xF1, 0xF3, 3),
        *((waiting, 0x80, 0xBF, waiting - 1) for waiting in (1, 2, 3)),
        *[(0, 0xE0, 0xE0, 4), (4, 0xA0, 0xBF, 1)],
        *[(0, 0xED, 0xED, 5), (5, 0x80, 0x9F, 1)],
        *[(0, 0xF0, 0xF0, 6), (6, 0x90, 0xBF, 2)],
        *[(0, 0xF4, 0xF4, 7), (7, 0x80, 0x8F, 2)],
    ]
    by_byte = np.full((9, 256), -1)  # state -1 is the last row
    for state, first, last, following in rules:
        by_byte[state, first : last + 1] = following
    by_token = np.empty((8, len(vocabulary)), np.int32)
    for token in range(len(vocabulary)):
        states = np.arange(8)
        for byte in vocabulary.bytes_of(token):
            states = by_byte[states, byte]
        by_token[:, token] = states
    return _automaton(by_token, np.arange(8) == 0, vocabulary.special)


def _as_words(text: str, vocabulary: Vocabulary) -> str:
    """Lower-case text with a space for each gap between words, or between unspaced characters."""
    text = lower(unicodedata.normalize("NFC", text), vocabulary.tokenizer.lang)
    return _NOT_A_WORD.sub(" ", UNSPACED.sub(r" \1 ", text))


def _spellings(vocabulary: Vocabulary) -> list[str]:
    """What each token adds to the text, in the form of `_as_words`."""
    if not isinstance(vocabulary, Subwords):
        return [_as_words(f" {word} ", vocabulary) for word in vocabulary.tokens]
    pieces = (vocabulary.bytes_of(x).decode(errors="replace") for x in range(len(vocabulary)))
    return [_as_words(piece.replace("\ufffd", _OTHER_LETTER), vocabulary) for piece in pieces]


def _known_tokens(text: str, vocabulary: Vocabulary, option: str) -> list[int]:
    for word in vocabulary.tokenizer.tokenize(text):
        if word not in vocabulary:
            raise MmcapError(f"{option} has the word {word!r}, which the model cannot write.")
    if vocabulary.special.unk in (tokens := vocabulary.encode(text)[:-1]) or not tokens:
        raise MmcapError(f"{option} is {text!r}, which the model cannot write.")
    return tokens


def _pattern(phrase: str, vocabulary: Vocabulary, option: str) -> str:
    """The phrase as the model would write it, between two spaces."""
    if not isinstance(vocabulary, Subwords):
        phrase = " ".join(vocabulary.tokenizer.tokenize(phrase))
    if not (words := _as_words(phrase, vocabulary).strip()):
        raise MmcapError(f"{option} takes words with commas between them, as in dog,red ball.")
    return f" {words} "


class _Match(NamedTuple):
    """A state of the search for phrases in a text."""

    tail: str  # the longest end of the text with which some phrase begins
    found: frozenset[str]  # the required phrases so far


class _Matcher:
    def __init__(self, required: Sequence[str], forbidden: Sequence[str]) -> None:
        self._required, self._forbidden = frozenset(required), tuple(forbidden)
        phrases = (" ", *required, *forbidden)
        self._beginnings = {one[:end] for one in phrases for end in range(len(one) + 1)}
        self.alphabet = sorted(set("".join(phrases)))

    def read(self, match: _Match, character: str) -> _Match | None:
        """None if a forbidden phrase has appeared."""
        if character == " " and match.tail.endswith(" "):
            return match
        text = match.tail + character
        if text.endswith(self._forbidden):
            return None
        found = match.found | {one for one in self._required if text.endswith(one)}
        tails = (text[start:] for start in range(len(text) + 1))
        return _Match(next(tail for tail in tails if tail in self._beginnings), found)

    def may_end(self, match: _Match) -> bool:
        ended = self.read(match, " ")
        return ended is not None and ended.found == self._required


def _by_token(matcher: _Matcher, spellings: Sequence[str]) -> tuple[Table, np.ndarray]:
    """The state after each token, and whether a caption may end in each state."""
    matches, rows = [_Match(" ", frozenset())], []
    numbers: dict[_Match | None, int] = {None: -1, matches[0]: 0}
    for match in matches:  # the list grows as states are discovered
        if len(matches) * len(spellings) > _MOST_ENTRIES:
            raise MmcapError("--require and --forbid have too many words together. List fewer.")
        # The last column is for any character that is in no phrase.
        after = [matcher.read(match, character) for character in [*matcher.alphabet, "\0"]]
        for one in after:
            if one is not None and one not in numbers:
                numbers[one] = len(matches)
                matches.append(one)
        rows.append([numbers[one] for one in after])
    by_character = np.array([*rows, [-1] * len(rows[0])], np.int32)  # state -1 is the last row
    column = {character: number for number, character in enumerate(matcher.alphabet)}
    following = np.empty((len(spellings), len(matches)), np.int32)
    for token, spelling in enumerate(spellings):
        states = np.arange(len(matches))
        for character in spelling:
            states = by_character[states, column.get(character, -1)]
        following[token] = states
    # A subword that completes a forbidden word is ruled out at once. The model would otherwise have
    # to go on with some other letters.
    is_forbidden = by_character[:, column[" "]] == -1
    following[is_forbidden[following]] = -1
    return following.T, np.array(list(map(matcher.may_end, matches)))


def _after_prefix(
    following: Table, accepts: np.ndarray, tokens: list[int]
) -> tuple[Table, np.ndarray]:
    """Put a state for each token of the prefix before the others."""
    state, count = 0, len(tokens)
    for token in tokens:
        if (state := following[state, token]) < 0:
            raise MmcapError("--prefix has a word that --forbid rules out.")
    forced = np.full((count, following.shape[1]), -1, np.int32)
    forced[np.arange(count), tokens] = [*range(1, count), state + count]
    shifted = np.where(following < 0, -1, following + count)
    return np.concatenate([forced, shifted]), np.concatenate([np.zeros(count, bool), accepts])


@lru_cache(4)
def wording(
    vocabulary: Vocabulary,
    prefix: str | None,
    required: tuple[str, ...],
    forbidden: tuple[str, ...],
) -> Automaton:
    """A caption must begin with the prefix, have every required phrase, and no forbidden one."""
    longest = sum(len(_known_tokens(phrase, vocabulary, "--require")) for phrase in required)
    matcher = _Matcher(
        [_pattern(phrase, vocabulary, "--require") for phrase in required],
        [_pattern(phrase, vocabulary, "--forbid") for phrase in forbidden],
    )
    following, accepts = _by_token(matcher, _spellings(vocabulary))
    if prefix is not None:
        tokens = _known_tokens(prefix, vocabulary, "--prefix")
        following, accepts = _after_prefix(following, accepts, tokens)
    return _automaton(following, accepts, vocabulary.special)._replace(longest=longest)


def _phrases(text: str | None) -> tuple[str, ...]:
    return () if text is None else tuple(map(str.strip, text.split(",")))


class Worded(DecodeOptions):
    """Options that hold the automaton of `prefix`, `require` and `forbid` in place of their text.

    Its tables are arguments of a jitted search, so other words need no new compilation.
    """

    wording: Automaton

    @property
    def has_wording(self) -> bool:
        return True


def with_tables(options: DecodeOptions, vocabulary: Vocabulary | None) -> DecodeOptions:
    if not options.has_wording:
        return options
    automaton = automata_for(options, vocabulary)[0]
    states = len(automaton.following)
    spare = ((0, max(_FEWEST_STATES, 1 << (states - 1).bit_length()) - states), (0, 0))
    following, needed = np.pad(automaton.following, spare), np.pad(automaton.needed, spare)
    # A search sizes its work by the number of required words.
    require = options.require and " ".join("x" * len(options.require.replace(",", " ").split()))
    worded = object.__new__(Worded)
    vars(worded).update(vars(options), prefix=None, require=require, forbid=None)
    vars(worded)["wording"] = automaton._replace(following=following, needed=needed)
    return worded


def automata_for(options: DecodeOptions, vocabulary: Vocabulary | None) -> list[Automaton]:
    """The automata that the options ask for. That of the wording comes first."""
    automata = []
    if isinstance(options, Worded):
        automata.append(options.wording)
    elif options.has_wording:
        if vocabulary is None:
            raise MmcapError("prefix, require and forbid are text, so pass the `vocabulary` too.")
        required, forbidden = _phrases(options.require), _phrases(options.forbid)
        automata.append(wording(vocabulary, options.prefix, required, forbidden))
        if (shortest := automata[0].shortest) >= NEVER:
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


def needed_after(automaton: Automaton, state: Array, words: int) -> Int[Array, "batch beam words"]:
    """The further tokens that the constraint needs after each one. Logits may have more columns."""
    spare = words - automaton.needed.shape[1]
    if spare < 0:
        raise MmcapError("the vocabulary has more tokens than the model. Pass the model's own.")
    needed = jnp.asarray(automaton.needed)[state]
    return jnp.pad(needed, ((0, 0), (0, 0), (0, spare)), constant_values=NEVER)
