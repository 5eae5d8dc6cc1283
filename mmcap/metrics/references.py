"""The references that captions are scored against, and what is derived from them once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mmcap.base.errors import MmcapError, some
from mmcap.text.tokenizer import tokenize


def ptb(text: str) -> str:
    return " ".join(tokenize(text))


@dataclass(frozen=True)
class ScoringOptions:
    lowercase: bool = False  # for sacreBLEU and chrF; the other metrics always lower-case
    idf: Sequence[Sequence[str]] | None = None  # captions by image, for CIDEr's frequencies
    paraphrases: Path | None = None  # METEOR's table


@dataclass(frozen=True)
class ReferenceSet:
    """The references that a metric reads. Their number may differ from image to image.

    Attributes:
        ids: The images' ids.
        raw: Each image's references, as they were written.
        tokens: The same as lower-cased tokens without punctuation, joined by spaces.
        lang: The language code.
    """

    ids: Sequence[object]
    raw: Sequence[Sequence[str]]
    lang: str
    options: ScoringOptions = ScoringOptions()

    def __post_init__(self) -> None:
        # ROUGE-L would give an empty caption full marks against an empty reference.
        if empty := [image for image, own in zip(self.ids, self.tokens, strict=True) if not own]:
            raise MmcapError(
                f"no reference of {some(empty)} has any words. Correct or remove them."
            )

    @cached_property
    def tokens(self) -> list[list[str]]:
        """PTB-tokenised references, less those that are only punctuation."""
        return [[words for text in texts if (words := ptb(text))] for texts in self.raw]

    @property
    def signature(self) -> str:
        low, high = min(map(len, self.tokens)), max(map(len, self.tokens))
        return f"lang:{self.lang}|refs:{low if low == high else f'{low}-{high}'}"
