"""The one place where examples become the arrays that a model reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
from jaxtyping import Bool, Float, Int

from mmcap.config.keys import DataConfig
from mmcap.data.rows import (
    NO_ROW,
    MeanObjects,
    Ragged,
    Stored,
    offsets_of,
    ranks_within,
    read_rows,
    select_objects,
)
from mmcap.data.scaling import Scaling, scaled, terms_of
from mmcap.data.store import Split
from mmcap.text.vocabulary import SpecialTokens, Vocabulary

FEATURES = frozenset({"image", "objects"})
JOINED_TOKENS = 256
OBJECT_DETAILS = frozenset({"object_boxes", "object_labels", "object_scores"})
MODALITIES = {"image": FEATURES | OBJECT_DETAILS, "source": frozenset({"source"})}


@dataclass(frozen=True)
class Task:
    lang: str
    inputs: frozenset[str]
    source: str | None  # the language of the sentence that is read, if one is

    def __str__(self) -> str:
        given = []
        if self.sees:
            given.append("the image")
        if self.source:
            given.append(f"a sentence in {self.source}")
        return f"{self.lang} from {' and '.join(given) or 'nothing'}"

    @property
    def sees(self) -> bool:
        return bool(self.inputs & FEATURES)

    @property
    def has_both(self) -> bool:
        """Whether there are features and source words, so that either could be left out."""
        return all(self.inputs & names for names in MODALITIES.values())

    def without(self, modality: str) -> "Task":
        source = None if modality == "source" else self.source
        return Task(self.lang, self.inputs - MODALITIES[modality], source)

    def sentences(self, split: Split) -> dict[str, list[str]]:
        """All the text of a split that the model's own vocabulary has to cover, by language."""
        languages = [self.lang]
        if self.source and "source" in self.inputs:
            languages.append(self.source)
        return {lang: [text for own in split.captions(lang) for text in own] for lang in languages}

    def captioned(self, split: Split) -> Split:
        """The split's images that have captions in the languages that are read and written."""
        return split.having(*filter(None, (self.lang, self.source)))


Arrays = dict[str, np.ndarray]
Rows = Int[np.ndarray, " batch"]
FILLER = -1  # the index of a row that only pads the batch


class Batch(TypedDict, total=False):
    """A dict of NumPy arrays with a row for each example. It has the keys that the data provide.

    Attributes:
        index: (batch,) int32. The place of the row's image in its split, or -1 for padding.
        image: (batch, width) float32. The image vector, centred and scaled.
        objects: (batch, objects, width) float32. The objects likewise, and then zeros.
        object_count: (batch,) int32. The number of real objects.
        object_boxes: (batch, objects, 4) float32. Each object's x1, y1, x2, y2, from 0 to 1.
        object_labels: (batch, objects) int32. The detector's number for each object's class.
        object_scores: (batch, objects) float32. The detector's confidence in each object.
        source: (batch, words) int32. The source sentence's tokens, EOS, and then padding.
        source_vector: (batch, width) float32. The last state of a transfer model's source model.
        language: (batch,) int32. The language to write, as its place among the model's.
        image_mask: (batch,) bool. False where training hides the image and the objects.
        image_noise: (batch,) float32. The deviation of the noise that training adds to `image`.
        tokens: (batch, steps) int32. The decoder's input: BOS, and then the previous target.
        targets: (batch, steps) int32. The caption's tokens, EOS, and then padding.
        weights: (batch, steps) float32. 1 for a real target, and 0 for padding.
    """

    index: Int[np.ndarray, " batch"]
    image: Float[np.ndarray, "batch width"]
    objects: Float[np.ndarray, "batch objects width"]
    object_count: Int[np.ndarray, " batch"]
    object_boxes: Float[np.ndarray, "batch objects 4"]
    object_labels: Int[np.ndarray, "batch objects"]
    object_scores: Float[np.ndarray, "batch objects"]
    source: Int[np.ndarray, "batch words"]
    source_vector: Float[np.ndarray, "batch width"]
    language: Int[np.ndarray, " batch"]
    image_mask: Bool[np.ndarray, " batch"]
    image_noise: Float[np.ndarray, " batch"]
    tokens: Int[np.ndarray, "batch steps"]
    targets: Int[np.ndarray, "batch steps"]
    weights: Float[np.ndarray, "batch steps"]


def _layout(annotation: Any) -> tuple[type, list[str]]:
    dtypes = {Int: np.int32, Float: np.float32, Bool: np.bool_}
    return dtypes[annotation.dtype], annotation.dim_str.split()


# The type and the axes of each array.
ARRAYS = {name: _layout(annotation) for name, annotation in Batch.__annotations__.items()}

_WIDTH_STEP = 8


@dataclass(frozen=True)
class SourceSentences:
    """Every source sentence, grouped by image: its tokens, or the source model's vector."""

    sentences: Ragged | Float[np.ndarray, "sentences width"]
    offsets: Int[np.ndarray, " images+1"]
    pad: int = 0  # the id that rows of tokens are filled up with
    firsts: Sequence[str] = ()  # the text of each image's first sentence, which a search reads

    @classmethod
    def encode(cls, by_image: Sequence[Sequence[str]], vocabulary: Vocabulary) -> "SourceSentences":
        offsets = offsets_of([len(texts) for texts in by_image])
        tokens, firsts = Examples.encode(by_image, vocabulary).tokens, [x[0] for x in by_image]
        return cls(tokens, offsets, vocabulary.special.pad, firsts)


@dataclass(frozen=True)
class SplitInputs:
    """What conditions a model on each image of a split. Features stay on disk until asked for."""

    task: Task
    arrays: Mapping[str, np.ndarray]
    rows: Int[np.ndarray, " images"]
    objects: Ragged | None = None
    sources: SourceSentences | None = None
    scalings: Mapping[str, Scaling] = field(default_factory=dict)
    language: int = 0  # the place of the language to write among the model's
    from_text: bool = False  # whether the image vectors were made from captions

    @classmethod
    def of(
        cls, split: Split, task: Task, config: DataConfig, seed: int, **rest: Any
    ) -> "SplitInputs":
        """Select the objects, if the task reads them or their mean stands in for the image."""
        objects = None
        if "objects" in task.inputs or ("image" in task.inputs and "image" not in split.arrays):
            objects = select_objects(split.arrays, split.rows, config, seed)
        return cls(
            task, split.arrays, split.rows, objects, from_text=split.data.origin.from_text, **rest
        )

    @property
    def items(self) -> Int[np.ndarray, " images"]:
        """The length of each image's item sequence: its objects, then the whole image."""
        if self.objects is None or "objects" not in self.task.inputs:
            return np.ones(len(self.rows), np.int64)
        return self.objects.lengths + 1

    @property
    def common_items(self) -> int:
        """Room for every image's items, in one of few sizes, since each is a shape to compile."""
        most = int(self.items.max())
        return most + -most % _WIDTH_STEP

    @property
    def source_lengths(self) -> Int[np.ndarray, " images"]:
        """The tokens in each image's longest source sentence, where the model reads tokens."""
        if self.sources is None or not isinstance(self.sources.sentences, Ragged):
            return np.zeros(len(self.rows), np.int64)
        return np.maximum.reduceat(self.sources.sentences.lengths, self.sources.offsets[:-1])

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """The features of a batch, by name, with the arrays whose rows `locate` numbers."""
        stored = {}
        if "image" in self.task.inputs and "image" in self.arrays:
            stored["image"] = Stored(self.arrays["image"], self.rows)
        elif "image" in self.task.inputs:
            assert self.objects is not None  # their mean stands in for the image
            means = MeanObjects(self.arrays["object_features"], self.objects)
            stored["image"] = Stored(means, np.arange(len(self.rows)))
        if "objects" in self.task.inputs and self.objects is not None:
            stored["objects"] = Stored(self.arrays["object_features"], self.objects.values)
        if self.sources is not None and not isinstance(vectors := self.sources.sentences, Ragged):
            stored["source_vector"] = Stored(vectors, np.arange(len(vectors)))
        return stored

    def describe_objects(self, image: int) -> list[dict[str, Any]]:
        """The box, score and label, where known, of each object that the model reads."""
        if self.objects is None or "objects" not in self.task.inputs:
            return []
        columns = {"box": "object_boxes", "score": "object_scores", "label": "object_labels"}
        known = {key: self.arrays[name] for key, name in columns.items() if name in self.arrays}
        rows = self.objects.values[self.objects.offsets[image] : self.objects.offsets[image + 1]]
        return [{key: array[row].tolist() for key, array in known.items()} for row in rows]

    def locate(self, images: Rows, items: int, sentences: Rows | int = 0, words: int = 0) -> Arrays:
        """What `gather` gives, but with row numbers in place of the `stored` features."""
        batch: Arrays = {"index": images.astype(np.int32)}
        images = np.maximum(images, 0)
        if "image" in self.stored:
            batch["image"] = self.stored["image"].rows[images]
        if "objects" in self.task.inputs and self.objects is not None:
            batch["objects"], real = self.objects.pad(images, items - 1, NO_ROW)
            batch["object_count"] = real.sum(axis=1, dtype=np.int32)
            for name in sorted(self.task.inputs & OBJECT_DETAILS):
                details = self.arrays[name]
                batch[name] = np.zeros(real.shape + details.shape[1:], ARRAYS[name][0])
                batch[name][real] = details[batch["objects"][real]]
        if self.sources is not None:
            first, stop = self.sources.offsets[images], self.sources.offsets[images + 1]
            known, chosen = self.sources.sentences, first + sentences % (stop - first)
            if isinstance(known, Ragged):
                batch["source"] = known.pad(chosen, words, self.sources.pad)[0]
            else:
                batch["source_vector"] = chosen
        if "language" in self.task.inputs:
            batch["language"] = np.full(len(images), self.language, np.int32)
        return batch

    def read(self, located: Arrays) -> Arrays:
        """Replace the row numbers of `locate` by the features."""
        features = {name: read_rows(x.array, located[name]) for name, x in self.stored.items()}
        return scaled(located | features, terms_of(self.scalings))

    def gather(self, images: Rows, items: int, sentences: Rows | int = 0, words: int = 0) -> Arrays:
        """The inputs of these images. A FILLER row repeats the first image of the split.

        `sentences` picks among an image's source sentences, which are cut or padded to `words`.
        """
        return self.read(self.locate(images, items, sentences, words))


@dataclass(frozen=True)
class Examples:
    """Captions as token ids that end in EOS, each with its image and its rank in the image."""

    tokens: Ragged
    images: Int[np.ndarray, " captions"]
    ranks: Int[np.ndarray, " captions"]
    special: SpecialTokens

    @classmethod
    def encode(cls, captions: Sequence[Sequence[str]], vocabulary: Vocabulary) -> "Examples":
        counts = np.array([len(texts) for texts in captions])
        tokens = Ragged.of([vocabulary.encode(text) for texts in captions for text in texts])
        images = np.repeat(np.arange(len(counts)), counts)
        return cls(tokens, images, ranks_within(counts), vocabulary.special)

    def __len__(self) -> int:
        return len(self.images)

    def joined(self, most: int = JOINED_TOKENS) -> "Examples":
        """The same tokens, with each image's captions together in rows of up to `most` tokens."""
        offsets, firsts = self.tokens.offsets, [0]
        for caption in range(1, len(self)):
            is_full = offsets[caption + 1] - offsets[firsts[-1]] > most
            if is_full or self.images[caption] != self.images[firsts[-1]]:
                firsts.append(caption)
        tokens = Ragged(self.tokens.values, offsets[[*firsts, len(self)]])
        return Examples(tokens, self.images[firsts], self.ranks[firsts], self.special)


def shifted(targets: Int[np.ndarray, "batch steps"], bos: int) -> Int[np.ndarray, "batch steps"]:
    """What the model reads before each target: BOS, and then the target before."""
    return np.concatenate([np.full_like(targets[:, :1], bos), targets[:, :-1]], axis=1)


def common_width(longest: int) -> int:
    """A width that holds this many tokens, out of few, since each is a shape to compile."""
    return max(2 * _WIDTH_STEP, int(longest + -longest % _WIDTH_STEP))


def locate_batch(
    inputs: SplitInputs,
    examples: Examples,
    rows: Rows,
    items: int,
    steps: int,
    sentences: Rows | int = 0,
) -> Arrays:
    """What `build_batch` gives, but with row numbers in place of the features."""
    real, rows = rows != FILLER, np.maximum(rows, 0)
    targets, present = examples.tokens.pad(rows, steps, examples.special.pad)
    return {
        **inputs.locate(np.where(real, examples.images[rows], FILLER), items, sentences, steps),
        "tokens": shifted(targets, examples.special.bos),
        "targets": targets,
        "weights": (present & real[:, None]).astype(np.float32),
    }


def build_batch(
    inputs: SplitInputs,
    examples: Examples,
    rows: Rows,
    items: int,
    steps: int,
    sentences: Rows | int = 0,
) -> Arrays:
    """A teacher-forced batch. Padding tokens and FILLER rows have weight zero.

    Source sentences take the same number of steps, so that they add no shapes to compile.
    """
    return inputs.read(locate_batch(inputs, examples, rows, items, steps, sentences))


def fill(rows: np.ndarray, size: int) -> Rows:
    return np.pad(rows, (0, size - len(rows)), constant_values=FILLER)


def in_batches(rows: np.ndarray, size: int) -> Iterator[Rows]:
    """Cut rows into batches of one size, filling up the last."""
    return (fill(rows[start : start + size], size) for start in range(0, len(rows), size))


def by_length(
    lengths: Int[np.ndarray, " rows"], size: int, budget: int, multiple: int
) -> Iterator[tuple[Rows, int]]:
    """Yield batches of rows with similar lengths, and the width that each is padded to.

    A batch has `size` rows if that keeps it within `budget` tokens. Longer rows get smaller
    batches, whose size is `multiple` times a power of two.
    """
    order = np.argsort(lengths, kind="stable")
    widths = np.array([common_width(length) for length in lengths[order]])
    start = 0
    while start < len(order):
        while size > multiple and (size * widths[start] > budget):
            fewer = min(budget // widths[start], 2 * (len(order) - start) - 1, size - 1) // multiple
            size = multiple << max(0, int(fewer).bit_length() - 1)
        fitting = np.searchsorted(widths, max(budget // size, widths[start]), "right")
        stop = min(start + size, int(fitting))
        yield fill(order[start:stop], size), int(widths[stop - 1])
        start = stop
