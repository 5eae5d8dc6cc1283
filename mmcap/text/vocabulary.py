"""The map between words and token ids."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from mmcap.text.tokenizer import tokenize

SPECIALS = ("<pad>", "<bos>", "<eos>", "<unk>")
PAD, BOS, EOS, UNK = range(len(SPECIALS))


class SpecialTokens(NamedTuple):
    """The ids of padding, of a sentence's beginning and end, and of an unknown word."""

    pad: int = PAD
    bos: int = BOS
    eos: int = EOS
    unk: int = UNK

    @property
    def never_written(self) -> tuple[int, ...]:
        """The ids that a search must not choose. One that also ends the sentence is allowed."""
        return tuple(token for token in (self.pad, self.bos, self.unk) if token != self.eos)


def before_end(ids: Iterable[int]) -> list[int]:
    return list(takewhile(lambda n: n not in (EOS, PAD), ids))


class Vocabulary:
    """The special tokens, then the words. A word outside it becomes UNK, or is dropped."""

    special = SpecialTokens()

    def __init__(self, words: Sequence[str], drop_unknown: bool) -> None:
        self.words = tuple(words)
        self.drop_unknown = drop_unknown
        self.tokens = SPECIALS + self.words
        self._ids = {word: number for number, word in enumerate(words, len(SPECIALS))}

    @staticmethod
    def build(
        captions: Iterable[str], min_count: int, drop_unknown: bool, known: Sequence[str] = ()
    ) -> "Vocabulary":
        """After the `known` words, those seen at least `min_count` times, most frequent first."""
        counts = Counter(chain.from_iterable(map(tokenize, captions)))
        words = [word for word, n in counts.items() if n >= min_count and word not in SPECIALS]
        words.sort(key=lambda word: (-counts[word], word))
        return Vocabulary(list(dict.fromkeys([*known, *words])), drop_unknown)

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def encode(self, caption: str) -> list[int]:
        """The caption's token ids, ending in EOS."""
        ids = (self._ids.get(word, UNK) for word in tokenize(caption))
        return [number for number in ids if number != UNK or not self.drop_unknown] + [EOS]

    def decode(self, ids: Iterable[int]) -> str:
        """The words before the first EOS."""
        return " ".join(self.tokens[n] for n in before_end(ids))

    def word_places(self, ids: Sequence[int]) -> list[int]:
        """For each token before EOS, the number of the decoded word that it is part of."""
        ends = range(1, len(before_end(ids)) + 1)
        return [max(1, len(self.decode(ids[:end]).split())) - 1 for end in ends]
