"""The references that captions are scored against, and what is derived from them once."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some
from mmcap.text.tokenizer import (
    UNSPACED,
    Tokenizer,
    check_script,
    is_unspaced,
    lower,
    tokenizer_for,
)


@dataclass(frozen=True)
class ScoringOptions:
    """The choices that change a score.

    Attributes:
        lowercase: Whether sacreBLEU, chrF and the tokeniser `none` ignore case. The other
            tokenisers always do.
        idf: Captions for each of some other images, from which CIDEr takes its n-gram weights.
        paraphrases: The path of a paraphrase table for METEOR.
        tokenizer: The name of a tokeniser, or None for the language's default.
        instances: For CHAIR, the objects that are annotated in each image.
    """

    lowercase: bool = False
    idf: Sequence[Sequence[str]] | None = None
    paraphrases: Path | None = None
    tokenizer: str | None = None
    instances: Mapping[str, set[str]] | None = None


@dataclass(frozen=True)
class ReferenceSet:
    """The references that a metric reads. Their number may differ from image to image.

    Attributes:
        ids: The images' ids.
        raw: Each image's references, as they were written.
        tokens: The same references as tokens joined by spaces. Split captions with `tokenize`
            to compare them with these.
        lang: The language code.
        options: The tokeniser and the other choices that change a score.
        sources: The sentence that the model read for each image, or None if it read none.
    """

    ids: Sequence[object]
    raw: Sequence[Sequence[str]]
    lang: str
    options: ScoringOptions = ScoringOptions()
    sources: Sequence[str] | None = None

    def __post_init__(self) -> None:
        # ROUGE-L would give an empty caption full marks against an empty reference.
        if empty := [image for image, own in zip(self.ids, self.tokens, strict=True) if not own]:
            raise MmcapError(
                f"no reference of {some(empty)} has any words. Correct or remove them."
            )
        texts = [text for own in self.raw for text in own]
        chosen = self.options.tokenizer is not None
        check_script(texts, self.lang, self.tokenizer, "the references' text", chosen=chosen)
        chose_char = self.tokenizer.name == "char" and not is_unspaced(self.lang)
        if chose_char and not any(map(UNSPACED.search, texts)):
            warn(
                "the tokenizer char splits only scripts without spaces, and keeps these "
                "references' words whole. For a score on their characters, use the metric chrf."
            )

    def with_sources(self, sources: Sequence[str]) -> "ReferenceSet":
        # Unlike `replace`, this neither tokenises the references again nor repeats their warnings.
        changed = copy(self)
        object.__setattr__(changed, "sources", sources)
        return changed

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_for(self.options.tokenizer, self.lang)

    @property
    def _lowers_first(self) -> bool:
        return self.options.lowercase and self.tokenizer.name == "none"

    def tokenize(self, text: str) -> list[str]:
        """Split a caption in the same way as the references."""
        if self._lowers_first:
            text = lower(text, self.lang)
        return self.tokenizer.tokenize(text)

    def tokenized(self, text: str) -> str:
        """A caption's tokens joined by spaces, which is the form of `tokens`."""
        return " ".join(self.tokenize(text))

    @cached_property
    def tokens(self) -> list[list[str]]:
        """Each image's tokenised references, leaving out any that has no tokens."""
        return [[words for text in own if (words := self.tokenized(text))] for own in self.raw]

    @property
    def signature(self) -> str:
        low, high = min(map(len, self.tokens)), max(map(len, self.tokens))
        return f"lang:{self.lang}|refs:{low if low == high else f'{low}-{high}'}"

    @property
    def tokenizer_signature(self) -> str:
        return f"tok:{self.tokenizer.name}" + (",lowercase" if self._lowers_first else "")
