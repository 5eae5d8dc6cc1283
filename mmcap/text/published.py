"""The vocabulary of a pretrained model, which wraps the tokeniser that was published with it."""

from collections.abc import Iterable
from typing import ClassVar

import tokenizers

from mmcap.io.errors import MmcapError
from mmcap.text.tokenizer import PTB, tokenizer_for
from mmcap.text.vocabulary import SpecialTokens, Subwords, check_caption


def _bytes_by_letter() -> dict[str, int]:
    """A byte-level tokeniser writes visible bytes as in Latin-1, and the others from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    letters = {chr(0x100 + number): byte for number, byte in enumerate(others)}
    return letters | {chr(byte): byte for byte in visible}


_BYTES = _bytes_by_letter()


class PublishedVocabulary(Subwords):
    """The subwords of a tokenizer.json. Text that spells a special token is encoded as text.

    Args:
        model: The content of tokenizer.json.
        pad, bos, eos, unk: The spellings of these special tokens.
        lang: The language of the captions, for callers that count their words.
    """

    _DECODER: ClassVar[type] = tokenizers.decoders.ByteLevel

    def __init__(
        self, model: bytes, *, pad: str, bos: str, eos: str, unk: str, lang: str = ""
    ) -> None:
        try:
            self._published = published = tokenizers.Tokenizer.from_buffer(model)
        except ValueError as error:
            raise MmcapError(f"tokenizer.json is damaged ({error}). Fetch it again.") from error
        published.no_padding()
        published.no_truncation()
        published.encode_special_tokens = True  # which means: as ordinary text
        added = published.get_added_tokens_decoder()
        self._reserved = {token.content: number for number, token in added.items() if token.special}
        self._added = {number: "" if x.special else x.content for number, x in added.items()}
        if not isinstance(published.decoder, self._DECODER):
            raise MmcapError(f"tokenizer.json must have the decoder {self._DECODER.__name__}.")
        self.model, self.drop_unknown, self.lowercase = model, False, False
        self.tokenizer = tokenizer_for(None, lang) if lang else PTB
        self.special = SpecialTokens(*map(self.special_id, (pad, bos, eos, unk)))
        self.tokens = tuple(
            added[token].content
            if token in added
            else self.bytes_of(token).decode(errors="replace")
            for token in range(published.get_vocab_size())
        )
        self.words = tuple(token for token in self.tokens if token not in self._reserved)

    # A module holds its vocabulary, and equal modules share their compiled programs.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, PublishedVocabulary) and self.model == other.model

    def __hash__(self) -> int:
        return hash(self.model)

    def special_id(self, spelling: str) -> int:
        """The id of a special token, for a model's own template."""
        if spelling not in self._reserved:
            raise MmcapError(f"tokenizer.json lacks the special token {spelling}. Fetch it again.")
        return self._reserved[spelling]

    def bytes_of(self, token: int) -> bytes:
        """The UTF-8 that a token adds to the text, which may begin or end within a character."""
        if token in self._added:
            return self._added[token].encode()
        return bytes(_BYTES[letter] for letter in self._published.id_to_token(token) or "")

    def text_ids(self, text: str) -> list[int]:
        """The ids of exactly this text, with no end mark."""
        return list(self._published.encode(text, add_special_tokens=False).ids)

    def encode(self, caption: str) -> list[int]:
        """Turn one caption into token ids. It begins with a space, since it follows a prompt."""
        check_caption(caption)
        return [*self.text_ids("".join(f" {word}" for word in caption.split())), self.special.eos]

    def decode_words(self, ids: Iterable[int]) -> list[str]:
        """The decoded text without any special tokens, split at its white space."""
        text: str = self._published.decode(self._sentence(ids), skip_special_tokens=True)
        return text.split()
