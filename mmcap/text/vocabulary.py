"""The map between words and token ids."""

import operator
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import chain
from typing import Any, NamedTuple

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError, some
from mmcap.text.tokenizer import PTB, Tokenizer

SPECIALS = ("<pad>", "<bos>", "<eos>", "<unk>")
PAD, BOS, EOS, UNK = range(len(SPECIALS))


class SpecialTokens(NamedTuple):
    """The ids of padding, of a sentence's beginning and end, and of an unknown word.

    >>> SpecialTokens()
    SpecialTokens(pad=0, bos=1, eos=2, unk=3)
    """

    pad: int = PAD
    bos: int = BOS
    eos: int = EOS
    unk: int = UNK

    @property
    def never_written(self) -> tuple[int, ...]:
        """The ids of `pad`, `bos` and `unk`, except any that is also the id of `eos`."""
        return tuple(token for token in (self.pad, self.bos, self.unk) if token != self.eos)


def before_end(ids: Iterable[int]) -> list[int]:
    """The ids before the first end-of-sentence or padding token."""
    row = list(ids)
    for end in (EOS, PAD):
        if end in row:
            row = row[: row.index(end)]
    return row


def _integers(ids: Any) -> list[int]:
    """A list, a NumPy row or a JAX row as Python's integers."""
    row = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(row, list):
        if isinstance(row, str | bytes | Mapping | Set) or not isinstance(row, Iterable):
            raise TypeError(f"ids must be a row of token ids, not {reprlib.repr(ids)}.")
        row = list(row)
    try:
        return list(map(operator.index, row))
    except TypeError:
        if any(isinstance(item, list | tuple) or getattr(item, "ndim", 0) for item in row):
            raise TypeError(
                f"ids must be one row of token ids, but {reprlib.repr(row)} is nested. "
                "Decode each row by itself."
            ) from None
        raise TypeError(f"token ids must be integers, not {reprlib.repr(row)}.") from None


def _refuse_one_string(name: str, value: object) -> None:
    if isinstance(value, str):
        raise TypeError(f"{name} must be a list of strings, not the string {reprlib.repr(value)}.")


def check_caption(caption: object) -> None:
    if not isinstance(caption, str):
        raise TypeError(f"a caption must be one string, not {reprlib.repr(caption)}.")


class Vocabulary:
    """Turns text into token ids and back. The four special tokens come first, then the words.

    Args:
        words: The distinct words, without the special tokens. The first gets the id 4.
        drop_unknown: Whether `encode` leaves out a word that is not in the vocabulary. Otherwise
            the word becomes `<unk>`.
        tokenizer: Splits text into words, and joins them again. The default is `ptb`.

    Attributes:
        tokens: The text of every token, indexed by its id.
        special: The ids of the special tokens, as `pad`, `bos`, `eos` and `unk`.
        words: The tokens without the special ones.

    >>> vocabulary = Vocabulary(["a", "dog"], drop_unknown=False)
    >>> vocabulary.tokens
    ('<pad>', '<bos>', '<eos>', '<unk>', 'a', 'dog')
    >>> vocabulary.tokens[vocabulary.special.eos]
    '<eos>'
    """

    special = SpecialTokens()

    @checked
    def __init__(
        self, words: Sequence[str], drop_unknown: bool, tokenizer: Tokenizer = PTB
    ) -> None:
        _refuse_one_string("words", words)
        self.words = tuple(words)
        self.drop_unknown = drop_unknown
        self.tokenizer = tokenizer
        self.tokens = SPECIALS + self.words
        self._ids = {word: number for number, word in enumerate(self.words, len(SPECIALS))}
        if len(self._ids) < len(self.words):
            repeated = [word for word, count in Counter(self.words).items() if count > 1]
            raise MmcapError(f"the vocabulary lists {some(repeated)} more than once.")

    @staticmethod
    @checked
    def build(
        captions: Iterable[str],
        min_count: int,
        drop_unknown: bool,
        known: Sequence[str] = (),
        tokenizer: Tokenizer = PTB,
    ) -> "Vocabulary":
        """Make the vocabulary of some captions, with the most frequent word first.

        Args:
            captions: The training text.
            min_count: How often a word must occur to be included.
            drop_unknown: As for the constructor.
            known: Words that come first and keep their order, such as an earlier model's.
            tokenizer: As for the constructor.

        >>> Vocabulary.build(["A dog.", "A cat.", "A dog runs."], 2, drop_unknown=False).words
        ('a', 'dog')
        """
        _refuse_one_string("captions", captions)
        _refuse_one_string("known", known)
        counts = Counter(chain.from_iterable(map(tokenizer.tokenize, captions)))
        words = [word for word, n in counts.items() if n >= min_count and word not in SPECIALS]
        words.sort(key=lambda word: (-counts[word], word))
        return Vocabulary(list(dict.fromkeys([*known, *words])), drop_unknown, tokenizer)

    def __len__(self) -> int:
        """The number of tokens, including the special ones.

        >>> len(Vocabulary(["a", "dog"], drop_unknown=False))
        6
        """
        return len(self.tokens)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def encode(self, caption: str) -> list[int]:
        """Turn one caption into token ids, which end with `special.eos`.

        >>> Vocabulary(["a", "dog"], drop_unknown=False).encode("A black dog.")
        [4, 3, 5, 2]
        """
        check_caption(caption)
        ids = (self._ids.get(word, UNK) for word in self.tokenizer.tokenize(caption))
        return [number for number in ids if number != UNK or not self.drop_unknown] + [EOS]

    def _sentence(self, ids: Iterable[int]) -> list[int]:
        """The ids before the sentence's end, checked to be in the vocabulary."""
        row, size = before_end(_integers(ids)), len(self.tokens)
        if row and (min(row) < 0 or max(row) >= size):
            wrong = next(number for number in row if not 0 <= number < size)
            raise MmcapError(
                f"the token id {wrong} is not in this vocabulary, whose ids are 0 to {size - 1}."
            )
        return row

    def decode(self, ids: Iterable[int]) -> str:
        """Turn token ids into text, stopping at the first `special.eos` or `special.pad`.

        Args:
            ids: One row of integers, as a list or as a NumPy or JAX array of shape (length,).

        Raises:
            TypeError: If `ids` has several rows, or holds anything but integers.
            MmcapError: If an id of the sentence is not in the vocabulary.

        >>> Vocabulary(["a", "dog"], drop_unknown=False).decode([4, 5, 2, 0])
        'a dog'
        """
        return self.tokenizer.join([self.tokens[number] for number in self._sentence(ids)])

    def decode_words(self, ids: Iterable[int]) -> list[str]:
        """The words of the decoded text. Under `char`, each Chinese character is a word.

        >>> vocabulary = Vocabulary(["小", "狗"], False, Tokenizer("char"))
        >>> vocabulary.decode([4, 5, 2]), vocabulary.decode_words([4, 5, 2])
        ('小狗', ['小', '狗'])
        """
        return [self.tokens[number] for number in self._sentence(ids)]

    def word_places(self, ids: Sequence[int]) -> list[int]:
        """For each token of the sentence, the index in `decode_words` of the word it is part of."""
        return list(range(len(self._sentence(ids))))
