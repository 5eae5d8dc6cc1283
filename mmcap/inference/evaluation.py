"""Scoring a model on a split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.config.decoding import DecodeOptions
from mmcap.data.batches import MODALITIES, Examples, Task
from mmcap.data.store import Split
from mmcap.inference.forced import perplexity
from mmcap.inference.inputs import inputs_for, reads
from mmcap.inference.model import Model
from mmcap.inference.search import Caption
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.scoring import ScoreSheet, score_captions, warn_of_failures
from mmcap.runs.metadata import hashes_of
from mmcap.text.tokenizer import is_unspaced, tokenizer_for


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
    return tokenizer.join("<unk>" if hide else w for w, hide in zip(words, hidden, strict=True))


@dataclass(frozen=True)
class Controls:
    shuffle: str | None = None  # the input that every image takes from another
    mask_source: float | None = None  # the share of the source words that are hidden

    def __post_init__(self) -> None:
        if self.shuffle not in (None, *MODALITIES):
            raise unknown("--shuffle", str(self.shuffle), MODALITIES)
        if not 0 <= (self.mask_source or 0) <= 1:
            raise MmcapError(f"--mask-source is a share from 0 to 1, not {self.mask_source}.")

    def unread(self, model: Model, task: Task) -> tuple[str, str] | None:
        """An input to spoil that the model does not read, and the option that asks for it."""
        if self.shuffle and not reads(model, task, self.shuffle):
            return self.shuffle, f"--shuffle {self.shuffle}"
        if self.mask_source and not reads(model, task, "source"):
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


def _seen_images(model: Model, split: Split) -> list[object]:
    """The split's images that the model was trained on, unless it is known as its train split."""
    own = [one.fingerprint for one in model.metadata.sets]
    if split.name == "train" and split.data.fingerprint in own:
        return []
    known = np.isin(hashes_of(split.ids), model.training_images)
    return [image for image, trained in zip(split.ids, known, strict=True) if trained]


def warn_if_trained_on(model: Model, split: Split) -> None:
    for member in model.members:
        if seen := _seen_images(member, split):
            warn(
                f"{len(seen):,} of the {len(split):,} {split.name} images of {split.data.path} "
                f"have the ids of images that {member.name} was trained on ({some(seen, 3)}). If "
                "they are the same images, scores there are too high."
            )


class Evaluation:
    """A model's inputs and references on a split, which serve it with any weights.

    `tasks` has the task of each member. Source vectors are kept in the folder `cache`.
    """

    def __init__(
        self,
        model: Model,
        split: Split,
        tasks: Sequence[Task],
        references: ReferenceSet,
        controls: Controls = Controls(),
        cache: Path | None = None,
    ) -> None:
        self.split, self.task, self._controls = split, tasks[0], controls
        self._vocabulary, self.references, self.inputs = model.vocabulary, references, []
        if self.task.source:
            sources = [own[0] for own in split.captions(self.task.source)]
            self.references = references.with_sources(sources)
        for member, task in zip(model.members, tasks, strict=True):
            if unread := controls.unread(member, task):
                raise MmcapError(
                    "{} does not read the {}. Leave out {}.".format(member.name, *unread)
                )
            spoilt = controls.apply(split, task, model.config.seed)
            self.inputs.append(inputs_for(member, spoilt, task, cache=cache))
        self._seen = len({image for one in model.members for image in _seen_images(one, split)})

    @cached_property
    def _examples(self) -> Examples:
        return Examples.encode(self.references.raw, self._vocabulary)

    def _signature(self, model: Model, options: DecodeOptions) -> str:
        """How the captions were made, and whatever flatters their scores."""
        parts, origin = [f"split:{self.split.name}", options.signature], self.split.data.origin
        if model.others:
            parts.append(f"ensemble:{len(model.members)}")
        if any(member.epochs for member in model.members):
            epochs = ("+".join(map(str, member.weights_from)) for member in model.members)
            parts.append(f"epoch:{','.join(epochs)}")
        for name, inputs in MODALITIES.items():
            if inputs & model.network.reads and not inputs & self.task.inputs:
                parts.append(f"without:{name}")
        parts[-1] += self._controls.signature
        if origin.ground_truth_boxes and self.inputs[0].objects is not None:
            parts.append("boxes:ground-truth")
        if origin.from_text and self.task.sees:
            parts.append("features:from-text")
        if any(member.config.data.allow_leaks for member in model.members):
            parts.append("leaks:allowed")
        if self._seen:
            parts.append(f"trained_on:{self._seen}")
        return "|".join(parts)

    def _shares(self, captions: Sequence[Caption], names: Sequence[str]) -> dict[str, float]:
        """Signs of a model that ignores its input, rambles, or lacks the words, in per cent."""
        shares: dict[str, Any] = {
            "distinct": len({caption.text for caption in captions}) / len(captions),
            "cut_off": np.mean([not caption.ended for caption in captions]),
        }
        if "unknown_words" in names:
            tokenize = self._vocabulary.tokenizer.tokenize
            words = (word for own in self.references.raw for text in own for word in tokenize(text))
            shares["unknown_words"] = np.mean([word not in self._vocabulary for word in words])
        return {name: 100 * float(share) for name, share in shares.items()}

    def score(
        self,
        model: Model,
        options: DecodeOptions,
        names: Sequence[str],
        keep: Callable[[list[dict[str, Any]]], None] | None = None,
    ) -> tuple[list[str], ScoreSheet]:
        """Decode and score. The captions go to `keep` first, so that no scorer can lose them."""
        warn_of_failures(names, self.references)
        captions = model.search(self.inputs, options)
        texts = [caption.text for caption in captions]
        if keep is not None:
            keep(
                [{"image_id": i, "caption": x} for i, x in zip(self.split.ids, texts, strict=True)]
            )
        sheet = score_captions(texts, self.references, names)
        sheet.model_scores = self._shares(captions, names)
        if "perplexity" in names:
            sheet.model_scores["perplexity"] = perplexity(model, self.inputs, self._examples)
        sheet.settings = self._signature(model, options)
        return texts, sheet

    def warn_of_flattery(self, model: Model) -> None:
        warn_if_trained_on(model, self.split)
        if self.split.data.origin.from_text and self.task.sees:
            warn(
                f"the features of {self.split.data.path} were made from its references, so these "
                "scores are higher than they would be on photographs."
            )
