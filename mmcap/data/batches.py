"""The one place where examples become the arrays that a model reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from mmcap.data.ragged import Ragged, ranks_within
from mmcap.text.vocabulary import BOS, Vocabulary

Batch = dict[str, np.ndarray]
Rows = Int[np.ndarray, " batch"]
FILLER = -1  # stands for a row that only pads the batch
FEATURES = frozenset({"image", "objects"})
# What a training batch can hold.
COLUMNS: dict[str, type] = {
    **dict.fromkeys(("image", "objects", "source_vector", "weights"), np.float32),
    **dict.fromkeys(("object_count", "source", "language", "tokens", "targets"), np.int32),
    "blind": np.bool_,  # the rows whose features are hidden
    "prompt": np.int32,  # in self-critical training, the row's lesson and image
}

_WIDTH_STEP = 8


@dataclass(frozen=True)
class Sources:
    """Every source sentence, grouped by image: its tokens, or the source model's vector."""

    sentences: Ragged | Float[np.ndarray, "sentences width"]
    offsets: Int[np.ndarray, " images+1"]


@dataclass(frozen=True)
class Columns:
    """What conditions a model on each image of a split. Features stay on disk until asked for."""

    inputs: frozenset[str]
    arrays: Mapping[str, np.ndarray]
    rows: Int[np.ndarray, " images"]
    objects: Ragged | None = None
    sources: Sources | None = None
    scale: float = 1.0  # image and object features are divided by it
    language: int = 0  # the place of the language to write among the model's

    @property
    def items(self) -> Int[np.ndarray, " images"]:
        """The length of each image's item sequence: its objects, then the whole image."""
        if self.objects is None or "objects" not in self.inputs:
            return np.ones(len(self.rows), np.int64)
        return self.objects.lengths + 1

    @property
    def common_items(self) -> int:
        """Room for every image's items, in one of few sizes, since each is a shape to compile."""
        most = int(self.items.max())
        return most + -most % _WIDTH_STEP

    @property
    def sees(self) -> bool:
        return bool(self.inputs & FEATURES)

    @property
    def source_lengths(self) -> Int[np.ndarray, " images"]:
        """The tokens in each image's longest source sentence, where the model reads tokens."""
        if self.sources is None or not isinstance(self.sources.sentences, Ragged):
            return np.zeros(len(self.rows), np.int64)
        return np.maximum.reduceat(self.sources.sentences.lengths, self.sources.offsets[:-1])

    def _objects(self, objects: Ragged, images: Rows, width: int) -> tuple[np.ndarray, np.ndarray]:
        rows, real = objects.pad(images, width)
        features = self.arrays["object_features"]
        padded = np.zeros((*real.shape, features.shape[1]), np.float32)
        padded[real] = features[rows[real]]
        return padded, real.sum(axis=1, dtype=np.int32)

    def _image(self, images: Rows) -> np.ndarray:
        if "image" in self.arrays:
            return self.arrays["image"][self.rows[images]].astype(np.float32)
        assert self.objects is not None  # their mean stands in for the image
        objects, counts = self._objects(self.objects, images, self.objects.lengths[images].max())
        return objects.sum(axis=1) / np.maximum(counts, 1, dtype=np.float32)[:, None]

    def describe_objects(self, image: int) -> list[dict[str, Any]]:
        """The box, score and label, where known, of each object that the model reads."""
        if self.objects is None or "objects" not in self.inputs:
            return []
        columns = {"box": "object_boxes", "score": "object_scores", "label": "object_labels"}
        known = {key: self.arrays[name] for key, name in columns.items() if name in self.arrays}
        rows = self.objects.values[self.objects.offsets[image] : self.objects.offsets[image + 1]]
        return [{key: array[row].tolist() for key, array in known.items()} for row in rows]

    def gather(self, images: Rows, items: int, sentences: Rows | int = 0, words: int = 0) -> Batch:
        """The inputs of these images.

        `sentences` picks among an image's source sentences, which are cut or padded to `words`.
        """
        batch = {}
        if "image" in self.inputs:
            batch["image"] = self._image(images)
        if "objects" in self.inputs and self.objects is not None:
            batch["objects"], batch["object_count"] = self._objects(self.objects, images, items - 1)
        for name in batch.keys() & FEATURES:
            batch[name] /= self.scale
        if self.sources is not None:
            first, stop = self.sources.offsets[images], self.sources.offsets[images + 1]
            known, chosen = self.sources.sentences, first + sentences % (stop - first)
            if isinstance(known, Ragged):
                batch["source"] = known.pad(chosen, words)[0]
            else:
                batch["source_vector"] = known[chosen]
        if "language" in self.inputs:
            batch["language"] = np.full(len(images), self.language, np.int32)
        return batch


@dataclass(frozen=True)
class Examples:
    """Captions as token ids that end in EOS, each with its image and its rank in the image."""

    tokens: Ragged
    images: Int[np.ndarray, " captions"]
    ranks: Int[np.ndarray, " captions"]

    @classmethod
    def encode(cls, captions: Sequence[Sequence[str]], vocabulary: Vocabulary) -> "Examples":
        counts = np.array([len(texts) for texts in captions])
        tokens = Ragged.of([vocabulary.encode(text) for texts in captions for text in texts])
        return cls(tokens, np.repeat(np.arange(len(counts)), counts), ranks_within(counts))

    def __len__(self) -> int:
        return len(self.images)


def shifted(targets: Int[np.ndarray, "batch steps"]) -> Int[np.ndarray, "batch steps"]:
    """What the model reads before each target: BOS, and then the target before."""
    return np.concatenate([np.full_like(targets[:, :1], BOS), targets[:, :-1]], axis=1)


def common_width(longest: int) -> int:
    """A width that holds this many tokens, out of few, since each is a shape to compile."""
    return max(2 * _WIDTH_STEP, int(longest + -longest % _WIDTH_STEP))


def build_batch(
    columns: Columns,
    examples: Examples,
    rows: Rows,
    items: int,
    steps: int,
    sentences: Rows | int = 0,
) -> Batch:
    """A teacher-forced batch. Padding tokens and FILLER rows have weight zero.

    Source sentences take the same number of steps, so that they add no shapes to compile.
    """
    real, rows = rows != FILLER, np.maximum(rows, 0)
    targets, present = examples.tokens.pad(rows, steps)
    return {
        **columns.gather(examples.images[rows], items, sentences, steps),
        "tokens": shifted(targets),
        "targets": targets,
        "weights": (present & real[:, None]).astype(np.float32),
    }


def fill(rows: np.ndarray, size: int) -> Rows:
    return np.pad(rows, (0, size - len(rows)), constant_values=FILLER)


def in_batches(rows: np.ndarray, size: int) -> Iterator[Rows]:
    """Cut rows into batches of one size, filling up the last."""
    return (fill(rows[start : start + size], size) for start in range(0, len(rows), size))
