"""Controls that show whether a model uses an input, by spoiling that input."""

from dataclasses import dataclass, replace

import numpy as np

from mmcap.base.errors import MmcapError, unknown
from mmcap.data.store import Split
from mmcap.data.task import MODALITIES, Task
from mmcap.runs.run import Run
from mmcap.text.languages import is_unspaced
from mmcap.text.tokenizer import tokenizer_for
from mmcap.text.vocabulary import SPECIALS, UNK


def derangement(count: int, seed: int) -> np.ndarray:
    """A seeded permutation that moves everything: one cycle through a random order."""
    if count < 2:
        raise MmcapError("--shuffle needs a split of at least two images.")
    order = np.random.default_rng(seed).permutation(count)
    return np.roll(order, 1)[np.argsort(order)]


def masked(sentence: str, share: float, random: np.random.Generator, lang: str) -> str:
    """Hide this share of the words, rounded up or down at random so that it holds on average."""
    tokenizer = tokenizer_for("char" if is_unspaced(lang) else "none", lang)
    words = tokenizer.tokenize(sentence)
    hidden = random.permutation(len(words)) < int(share * len(words) + random.random())
    return tokenizer.join(
        SPECIALS[UNK] if hide else w for w, hide in zip(words, hidden, strict=True)
    )


@dataclass(frozen=True)
class Controls:
    shuffle: str | None = None  # the input that every image takes from another
    mask_source: float | None = None  # the share of the source words that are hidden

    def __post_init__(self) -> None:
        if self.shuffle not in (None, *MODALITIES):
            raise unknown("--shuffle", str(self.shuffle), MODALITIES)
        if not 0 <= (self.mask_source or 0) <= 1:
            raise MmcapError(f"--mask-source is a share from 0 to 1, not {self.mask_source}.")

    def unread(self, run: Run, task: Task) -> tuple[str, str] | None:
        """An input to spoil that the model does not read, and the option that asks for it."""
        if self.shuffle and not run.reads(task, self.shuffle):
            return self.shuffle, f"--shuffle {self.shuffle}"
        if self.mask_source and not run.reads(task, "source"):
            return "source", "--mask-source"
        return None

    def apply(self, split: Split, task: Task, seed: int) -> Split:
        if self.shuffle == "image":
            split = replace(split, rows=split.rows[derangement(len(split), seed)])
        if task.source is None:
            return split
        sentences = split.captions(task.source)
        if self.shuffle == "source":
            sentences = [sentences[image] for image in derangement(len(split), seed)]
        if self.mask_source:
            random = np.random.default_rng([seed, 3])
            sentences = [
                [masked(s, self.mask_source, random, task.source) for s in own] for own in sentences
            ]
        return split.with_captions(task.source, sentences)

    @property
    def signature(self) -> str:
        shuffle = f"|shuffle:{self.shuffle}" if self.shuffle else ""
        return shuffle + (f"|mask_source:{self.mask_source:g}" if self.mask_source else "")
