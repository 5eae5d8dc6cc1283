"""T5's vocabulary, and how mmcap makes up for the characters that it lacks.

Its tokeniser turns every such character into one token, a gap. T5 has learnt to copy gaps, and to
write one where German or French needs a letter that it lacks. So a translation's gaps are filled
from its source, as in Luong et al. (2015), or else by the spelling of its language.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

import regex
import tokenizers

from mmcap.io.errors import MmcapError
from mmcap.text.published import PublishedVocabulary
from mmcap.text.vocabulary import UNKNOWN, check_caption

_GAP = "\ufffd"
_UNSPELT = "\ue000"  # it is in no tokeniser, and unlike the gap's own sign it survives normalising
_LETTER = regex.compile(r"[\p{L}\p{N}]")
_WORD = regex.compile(rf"([\p{{L}}\p{{N}}{_GAP}]+)")
_SIMILAR = 0.6  # the least likeness of a source word and its copy
# The letter that a gap stands for, by the letters around it. The first rule that fits wins.
_FIRST = rf"(?<!\w){_GAP}"
_SPELLING = {
    "de": {rf"{_FIRST}(?=l(?!t)|f(?!fc|fi)|k|d|se|st(?:er|l)|rt)": "Ö", rf"{_FIRST}(?=\w)": "Ä"},
    "fr": {
        rf"^{_GAP}(?!\w)": "À",
        rf"{_FIRST}(?=a\b)": "Ç",
        rf"{_FIRST}(?=t[re])": "Ê",
        rf"{_GAP}(?=u|il|d[èi])": "œ",
        rf"(?<=\b[Nn]o|[Ii]sra|[Mm]icka|gu){_GAP}": "ë",
        rf"(?<=[aou]){_GAP}": "ï",
    },
}
# The shares of the sentences in which a language may need letters that cannot be made up for
_MOST_UNWRITABLE, _MOST_UNREADABLE = 0.01, 0.1


def _spelt(text: str, lang: str) -> str:
    """Fill the gaps that the language's spelling explains."""
    for pattern, letter in _SPELLING.get(lang, {}).items():
        text = regex.sub(pattern, letter, text)
    return text


def _is_shouted(text: str) -> bool:
    """Whether a text is in capitals, and more than an abbreviation."""
    return text.isupper() and sum(map(str.isalpha, text)) > 4


class T5Vocabulary(PublishedVocabulary):
    """The subwords of T5. Text in capitals is read in lower case, since T5 garbles it.

    Its `special.unk` is a masked word, for which T5 has a token from its pretraining.
    """

    _DECODER = tokenizers.decoders.Metaspace

    def __init__(self, model: bytes, lang: str = "") -> None:
        marks = {"pad": "<pad>", "bos": "<pad>", "eos": "</s>", "unk": "<extra_id_0>"}
        super().__init__(model, **marks, lang=lang)
        # The special tokens are spelt with "<", which is no piece. So no text becomes one of them.
        known = "".join(token for token in self.words if len(token) == 1 and token != "<")
        lacking = rf"[^{regex.escape(known)}\s\u200b\ufeff]"
        self._lacking = regex.compile(f"{lacking}+")
        self._source_word = regex.compile(rf"(?:[\p{{L}}\p{{N}}]|{lacking})+")

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return (_GAP if token == self.special_id("<unk>") else self._added[token]).encode()
        return str(self._published.id_to_token(token)).replace("▁", " ").encode()

    def _as_read(self, text: str) -> list[str]:
        """The parts between masked words. An emoji or another lacking sign stands by itself."""
        text = unicodedata.normalize("NFC", text).replace("…", "...")
        if _is_shouted(text):
            text = regex.sub(r"\w.*", lambda rest: rest[0].capitalize(), text)
        return [
            self._lacking.sub(lambda run: run[0] if _LETTER.search(run[0]) else f" {run[0]} ", part)
            for part in text.split(UNKNOWN)
        ]

    def encode(self, caption: str) -> list[int]:
        """Turn one sentence into token ids. The text "<unk>", a masked word, becomes one token."""
        check_caption(caption)
        parts = (self._lacking.sub(_UNSPELT, part) for part in self._as_read(caption))
        ids = [token for part in parts for token in (self.special.unk, *self.text_ids(part))]
        return [*ids[1:], self.special.eos]

    def decode_words(self, ids: Iterable[int]) -> list[str]:
        """The decoded text, split at its white space. A gap is written as U+FFFD."""
        return b"".join(map(self.bytes_of, self._sentence(ids))).decode().split()

    def _foreign_words(self, text: str, lang: str) -> list[str]:
        """The words with lacking characters, unless the language's spelling explains those."""
        words = (word for part in self._as_read(text) for word in self._source_word.findall(part))
        return [word for word in words if _spelt(self._lacking.sub(_GAP, word), lang) != word]

    def completed(self, translation: str, lang: str, source: str, source_lang: str) -> str:
        # A foreign word takes the place of its likeliest copy. If there is none, it goes last.
        parts, dropped = _WORD.split(translation), []
        places = list(range(1, len(parts), 2))
        for word in self._foreign_words(source, source_lang):
            read, runs = self._lacking.sub(_GAP, word).lower(), self._lacking.findall(word)
            likeness = {n: SequenceMatcher(None, read, parts[n].lower()).ratio() for n in places}
            if max(likeness.values(), default=0) < _SIMILAR:
                dropped.append(word)
                continue
            places.remove(place := max(likeness, key=likeness.__getitem__))
            if parts[place].count(_GAP) == len(runs):
                parts[place] = parts[place].replace(_GAP, "{}").format(*runs)
            else:
                parts[place] = word
        text = regex.sub(rf" ?{_GAP}(?!\w)", "", _spelt("".join(parts), lang))
        text = " ".join([*text.split(), *dropped])
        return text.upper() if _is_shouted(source) else text

    def check_letters(self, sentences: Sequence[str], lang: str, is_written: bool) -> None:
        foreign = ("".join(self._foreign_words(text, lang)) for text in sentences)
        needs = [{x for x in own if x.isalpha() and self._lacking.match(x)} for own in foreign]
        most = _MOST_UNWRITABLE if is_written else _MOST_UNREADABLE
        if (count := sum(map(bool, needs))) > most * len(sentences):
            letters = Counter(letter for own in needs for letter in sorted(own)).most_common(30)
            raise MmcapError(
                f"{count:,} of the {len(sentences):,} {lang} sentences need letters that T5's "
                f"tokeniser lacks: {' '.join(letter for letter, _ in letters)}. Train "
                "transformer/text instead, which learns its own subwords."
            )
