"""The maps between text and token ids, by words or by subword pieces."""

import operator
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from io import BytesIO
from itertools import chain
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from mmcap.io import limits
from mmcap.io.errors import MmcapError, some
from mmcap.io.validation import checked
from mmcap.text.tokenizer import PTB, Tokenizer, lower, tokenizer_for

UNKNOWN = "<unk>"
SPECIALS = ("<pad>", "<bos>", "<eos>", UNKNOWN)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class SpecialTokens(NamedTuple):
    """The ids of padding, of a sentence's beginning and end, and of an unknown word.

    >>> SpecialTokens()
    SpecialTokens(pad=0, bos=1, eos=2, unk=3)
    """

    pad: int = 0
    bos: int = 1
    eos: int = 2
    unk: int = 3

    @property
    def never_written(self) -> tuple[int, ...]:
        """The ids of `pad`, `bos` and `unk`, except any that is also the id of `eos`."""
        return tuple(token for token in (self.pad, self.bos, self.unk) if token != self.eos)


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
    """Turns text into token ids and back.

    Args:
        words: The distinct words, which take the ids that the special tokens leave free, in order.
        drop_unknown: Whether `encode` leaves out a word that is not in the vocabulary. Otherwise
            the word becomes `<unk>`.
        tokenizer: Splits text into words, and joins them again. The default is `ptb`.
        special: Four distinct ids for the special tokens. By default they come first.

    Attributes:
        tokens: The text of every token, indexed by its id.
        special: The ids of the special tokens, as `pad`, `bos`, `eos` and `unk`.
        words: The tokens without the special ones.

    >>> vocabulary = Vocabulary(["a", "dog"], drop_unknown=False)
    >>> vocabulary.tokens
    ('<pad>', '<bos>', '<eos>', '<unk>', 'a', 'dog')
    >>> Vocabulary(["a", "dog"], False, special=SpecialTokens(pad=5, bos=4, eos=0, unk=2)).tokens
    ('<eos>', 'a', '<unk>', 'dog', '<bos>', '<pad>')
    """

    @checked
    def __init__(
        self,
        words: Sequence[str],
        drop_unknown: bool,
        tokenizer: Tokenizer = PTB,
        special: SpecialTokens = SpecialTokens(),
    ) -> None:
        _refuse_one_string("words", words)
        self.words = tuple(words)
        self.drop_unknown = drop_unknown
        self.tokenizer = tokenizer
        self.special = special
        size = len(self.words) + len(special)
        free = [number for number in range(size) if number not in special]
        if len(free) != len(self.words):
            raise MmcapError(f"special must be four distinct ids below {size}, not {special}.")
        spellings = dict(zip([*special, *free], [*SPECIALS, *self.words], strict=True))
        self.tokens = tuple(spellings[number] for number in range(size))
        self._ids = dict(zip(self.words, free, strict=True))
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
        special: SpecialTokens = SpecialTokens(),
    ) -> "Vocabulary":
        """Make the vocabulary of some captions, with the most frequent word first.

        Args:
            captions: The training text.
            min_count: How often a word must occur to be included.
            drop_unknown: As for the constructor.
            known: Words that come first and keep their order, such as an earlier model's.
            tokenizer: As for the constructor.
            special: As for the constructor.

        >>> Vocabulary.build(["A dog.", "A cat.", "A dog runs."], 2, drop_unknown=False).words
        ('a', 'dog')
        """
        _refuse_one_string("captions", captions)
        _refuse_one_string("known", known)
        counts = Counter(chain.from_iterable(map(tokenizer.tokenize, captions)))
        words = [word for word, n in counts.items() if n >= min_count and word not in SPECIALS]
        words.sort(key=lambda word: (-counts[word], word))
        return Vocabulary(list(dict.fromkeys([*known, *words])), drop_unknown, tokenizer, special)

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
        words = self.tokenizer.tokenize(caption)
        if self.drop_unknown:
            words = [word for word in words if word in self._ids]
        return [self._ids.get(word, self.special.unk) for word in words] + [self.special.eos]

    def _sentence(self, ids: Iterable[int]) -> list[int]:
        """The ids before the sentence's end, checked to be in the vocabulary."""
        row, size = _integers(ids), len(self.tokens)
        for end in (self.special.eos, self.special.pad):
            if end in row:
                row = row[: row.index(end)]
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

    # A vocabulary that was not learnt from the data may lack characters, and then overrides these.

    def completed(self, translation: str, lang: str, source: str, source_lang: str) -> str:
        return translation

    def check_letters(self, sentences: Sequence[str], lang: str, is_written: bool) -> None:
        pass


# Some corpora come tokenised, as in "a man 's dog ." A model should not learn those spaces.
_LOOSE_SPACE = re.compile(r" (?=(?:[.,]|'s|n't)(?: |$))")


def _clean(text: str, lowercase: bool, lang: str) -> str:
    text = _LOOSE_SPACE.sub("", " ".join(unicodedata.normalize("NFC", text).split()))
    return lower(text, lang) if lowercase else text


class Subwords(Vocabulary):
    """A vocabulary of sentencepiece's subwords, which keep case and punctuation.

    A character that no piece covers is spelt in bytes, so any word can be written.

    Args:
        model: A serialised sentencepiece model.
        lowercase: Whether text is lower-cased before it is split.
        lang: The language by whose rules it is lower-cased. Without one, Unicode's general rules
            apply.
    """

    def __init__(self, model: bytes, lowercase: bool, lang: str = "") -> None:
        self.model, self.lowercase, self._lang = model, lowercase, lang
        self._pieces = pieces = SentencePieceProcessor(model_proto=model)
        special = SpecialTokens(pieces.pad_id(), pieces.bos_id(), pieces.eos_id(), pieces.unk_id())
        words = pieces.id_to_piece([token for token in range(len(pieces)) if token not in special])
        tokenizer = tokenizer_for(None, lang) if lang else PTB  # for callers that count words
        super().__init__(words, drop_unknown=False, tokenizer=tokenizer, special=special)

    @classmethod
    def learn(
        cls, captions: Iterable[str], size: int, lowercase: bool, lang: str = ""
    ) -> "Subwords":
        """Learn a byte-pair encoding of `size` tokens, or of fewer if the captions have no more."""
        model = BytesIO()
        try:
            SentencePieceTrainer.train(
                sentence_iterator=(_clean(text, lowercase, lang) for text in captions),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                byte_fallback=True,
                character_coverage=0.9999,
                normalization_rule_name="identity",
                max_sentence_length=4 * limits.CAPTION,
                **{f"{name}_id": token for name, token in SpecialTokens()._asdict().items()},
                unk_surface=f" {UNKNOWN}",
                num_threads=1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            least = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            cause = f"their bytes and letters alone are {least[1]}. Raise it" if least else error
            raise MmcapError(
                f"data.subwords={size} does not suit these captions: {cause}."
            ) from error
        return cls(model.getvalue(), lowercase, lang)

    def __contains__(self, word: object) -> bool:
        return True

    def bytes_of(self, token: int) -> bytes:
        """The UTF-8 that a token adds to the text, which may be only a part of a character."""
        if self._pieces.is_byte(token):
            return bytes.fromhex(self.tokens[token][3:-1])
        return self.tokens[token].replace("▁", " ").encode()

    def encode(self, caption: str) -> list[int]:
        """Turn one caption into token ids. The text "<unk>", a masked word, becomes one token."""
        check_caption(caption)
        first, *rest = self._pieces.encode(
            _clean(caption, self.lowercase, self._lang).split(UNKNOWN), num_threads=1
        )
        rest = [number for part in rest for number in (self.special.unk, *part)]
        return [*first, *rest, self.special.eos]

    def decode(self, ids: Iterable[int]) -> str:
        """Turn token ids into one line of text, as `Vocabulary.decode` does."""
        return " ".join(self.decode_words(ids))

    def decode_words(self, ids: Iterable[int]) -> list[str]:
        """The decoded text, split at its spaces and at any control characters that bytes spell."""
        return _CONTROL.sub(" ", self._pieces.decode(self._sentence(ids))).split()

    def word_places(self, ids: Sequence[int]) -> list[int]:
        """For each token of the sentence, the index in `decode_words` of the word it is part of."""
        row = self._sentence(ids)
        return [max(1, len(self.decode_words(row[:end]))) - 1 for end in range(1, len(row) + 1)]
