"""Subword pieces by sentencepiece, which keep case and punctuation and can spell any word."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from io import BytesIO

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from mmcap.base import limits
from mmcap.base.errors import MmcapError
from mmcap.text.languages import lower
from mmcap.text.tokenizer import PTB, tokenizer_for
from mmcap.text.vocabulary import BOS, EOS, PAD, SPECIALS, UNK, Vocabulary, check_caption

# Some corpora come tokenised, as in "a man 's dog ." A model should not learn those spaces.
_LOOSE_SPACE = re.compile(r" (?=(?:[.,]|'s|n't)(?: |$))")


def _clean(text: str, lowercase: bool, lang: str) -> str:
    text = _LOOSE_SPACE.sub("", " ".join(unicodedata.normalize("NFC", text).split()))
    return lower(text, lang) if lowercase else text


class Subwords(Vocabulary):
    """A vocabulary of subword pieces. A character that no piece covers is spelt in bytes.

    Args:
        model: A serialised sentencepiece model.
        lowercase: Whether text is lower-cased before it is split.
        lang: The language by whose rules it is lower-cased. Without one, Unicode's general rules
            apply.
    """

    def __init__(self, model: bytes, lowercase: bool, lang: str = "") -> None:
        self.model, self._lowercase, self._lang = model, lowercase, lang
        self._pieces = SentencePieceProcessor(model_proto=model)
        pieces = self._pieces.id_to_piece(list(range(len(SPECIALS), len(self._pieces))))
        tokenizer = tokenizer_for(None, lang) if lang else PTB  # for callers that count words
        super().__init__(pieces, drop_unknown=False, tokenizer=tokenizer)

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
                pad_id=PAD,
                bos_id=BOS,
                eos_id=EOS,
                unk_id=UNK,
                unk_surface=f" {SPECIALS[UNK]}",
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

    def byte_of(self, token: int) -> int | None:
        """The byte that a token stands for, or None if it is a piece of text."""
        return int(self.tokens[token][1:-1], 16) if self._pieces.is_byte(token) else None

    def encode(self, caption: str) -> list[int]:
        """Turn one caption into token ids. The text "<unk>", a masked word, becomes one token."""
        check_caption(caption)
        first, *rest = self._pieces.encode(
            _clean(caption, self._lowercase, self._lang).split(SPECIALS[UNK]), num_threads=1
        )
        return [*first, *(number for part in rest for number in (UNK, *part)), EOS]

    def decode(self, ids: Iterable[int]) -> str:
        """Turn token ids into one line of text, as `Vocabulary.decode` does."""
        return " ".join(self.decode_words(ids))

    def decode_words(self, ids: Iterable[int]) -> list[str]:
        """The decoded text, split at its spaces."""
        return self._pieces.decode(self._sentence(ids)).split()

    def word_places(self, ids: Sequence[int]) -> list[int]:
        """For each token of the sentence, the index in `decode_words` of the word it is part of."""
        row = self._sentence(ids)
        return [max(1, len(self.decode_words(row[:end]))) - 1 for end in range(1, len(row) + 1)]
