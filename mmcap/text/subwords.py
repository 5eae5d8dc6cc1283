"""Subword pieces by sentencepiece, which keep case and punctuation and can spell any word."""

import re
import unicodedata
from collections.abc import Iterable
from io import BytesIO

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from mmcap.base import limits
from mmcap.base.errors import MmcapError
from mmcap.text.vocabulary import BOS, EOS, PAD, SPECIALS, UNK, Vocabulary, before_end

# Some corpora come tokenised, as in "a man 's dog ." A model should not learn to write so.
_LOOSE_SPACE = re.compile(r" (?=(?:[.,]|'s|n't)(?: |$))")


def _clean(text: str, lowercase: bool) -> str:
    text = _LOOSE_SPACE.sub("", " ".join(unicodedata.normalize("NFC", text).split()))
    return text.lower() if lowercase else text


class Subwords(Vocabulary):
    """The "words" are pieces. A character outside them is spelt in bytes."""

    def __init__(self, model: bytes, lowercase: bool) -> None:
        self.model, self._lowercase = model, lowercase
        self._pieces = SentencePieceProcessor(model_proto=model)
        pieces = self._pieces.id_to_piece(list(range(len(SPECIALS), len(self._pieces))))
        super().__init__(pieces, drop_unknown=False)

    @classmethod
    def learn(cls, captions: Iterable[str], size: int, lowercase: bool) -> "Subwords":
        """Byte-pair encoding with `size` tokens, or as many as the captions yield."""
        model = BytesIO()
        try:
            SentencePieceTrainer.train(
                sentence_iterator=(_clean(text, lowercase) for text in captions),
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
        return cls(model.getvalue(), lowercase)

    def __contains__(self, word: object) -> bool:
        return True

    def encode(self, caption: str) -> list[int]:
        """The caption's token ids, ending in EOS. The text "<unk>" stands for a hidden word."""
        first, *rest = self._pieces.encode(
            _clean(caption, self._lowercase).split(SPECIALS[UNK]), num_threads=1
        )
        return [*first, *(number for part in rest for number in (UNK, *part)), EOS]

    def decode(self, ids: Iterable[int]) -> str:
        """The text before the first EOS, on one line."""
        return " ".join(self._pieces.decode(before_end(ids)).split())
