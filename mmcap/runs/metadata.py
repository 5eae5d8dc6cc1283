"""What a run records: what its model knows of its inputs, and how far its training has come."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import UInt64
from pydantic import PositiveInt

from mmcap.data.batches import Task
from mmcap.data.captions import ImageId
from mmcap.data.scaling import Scaling
from mmcap.data.statistics import Profile
from mmcap.data.store import Recipe, Store
from mmcap.ingest.records import IMAGE_EXTENSION
from mmcap.io import urls
from mmcap.io.errors import MmcapError
from mmcap.io.validation import validate
from mmcap.text.tokenizer import PTB, Tokenizer
from mmcap.text.vocabulary import SpecialTokens

Hashes = UInt64[np.ndarray, " images"]

# COCO and Flickr know a photograph by a number, which their data sets spell in several ways.
# A short number means that only within its folder.
_NUMBERED = re.compile(r"(?:.*coco_[a-z]+\d{4}_|.*/(?=\d{7}))?0*(\d+)(?:_[0-9a-f]{10})?")


@dataclass(frozen=True)
class TrainedOn:
    """A data set. Its `summary` is for the message that tells it from another."""

    path: str
    fingerprint: str
    summary: dict[str, str] = field(default_factory=dict)
    extractor: str | None = None
    recipe: Recipe | None = None
    arrays: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, data: Store) -> "TrainedOn":
        origin, path = data.origin, urls.named(data.path)
        return cls(
            path, data.fingerprint, data.summary, origin.extractor, origin.recipe, [*data.arrays]
        )


@dataclass(frozen=True)
class TrainedTask:
    """A language that the model was trained to write, and what it was given for that."""

    lang: str
    sees: bool
    source: str | None

    @classmethod
    def of(cls, task: Task) -> "TrainedTask":
        return cls(task.lang, task.sees, task.source)

    def __str__(self) -> str:
        return str(Task(self.lang, frozenset({"image"} if self.sees else ()), self.source))


@dataclass(frozen=True)
class BaseRecord:
    """The published model that a run's adapters change."""

    name: str  # on the hub, or a folder
    revision: str | None  # the commit on the hub
    digest: str  # the SHA-256 of its weights


@dataclass(frozen=True)
class RunMetadata:
    data: TrainedOn
    widths: dict[str, PositiveInt]
    scalings: dict[str, Scaling]  # by the name of the input
    profiles: dict[Literal["image", "objects"], Profile] = field(default_factory=dict)
    more_data: list[TrainedOn] = field(default_factory=list)
    tasks: list[TrainedTask] = field(default_factory=list)
    tokenizer: Tokenizer = PTB
    scoring_tokenizer: str | None = None  # None is the default of the language that is scored
    reads_paragraphs: bool = False  # whether its training sources often had several sentences
    vocabulary_digest: str | None = None
    weights_checksum: int | None = None  # of a packed run
    init: str | None = None  # the run whose weights it started from
    weights_from: list[int] = field(default_factory=list)  # a packed run's epochs, if not the best
    base: BaseRecord | None = None

    @property
    def sets(self) -> list[TrainedOn]:
        return [self.data, *self.more_data]

    @property
    def _with_extractor(self) -> TrainedOn:
        return next((one for one in self.sets if one.extractor), self.data)

    @property
    def extractor(self) -> str | None:
        return self._with_extractor.extractor

    @property
    def recipe(self) -> Recipe | None:
        """How its features are made from photographs, if that is known."""
        return self._with_extractor.recipe or Recipe.named(self.extractor)

    @property
    def image_is_mean(self) -> bool:
        """Whether the mean of the objects stood in for the image vector throughout training."""
        arrays = {name for one in self.sets for name in one.arrays}
        return "image" in self.widths and "object_features" in arrays and "image" not in arrays

    def with_sets(self, sets: Iterable[TrainedOn]) -> "RunMetadata":
        first, *more = sets
        return replace(self, data=first, more_data=more)

    def _with_paths(self, change: Callable[[str], str | None]) -> "RunMetadata":
        """Change each path. A network whose path becomes None keeps its name and its digest."""

        def network(name: str) -> str:
            return change(name) or Path(name).name

        def changed(one: TrainedOn) -> TrainedOn:
            recipe, extractor = one.recipe, one.extractor
            if recipe is not None:
                detector = recipe.detector and network(recipe.detector)
                recipe = replace(recipe, backbone=network(recipe.backbone), detector=detector)
            if extractor is not None:
                extractor = "+".join(map(network, extractor.split("+")))
            return replace(one, path=change(one.path) or "", extractor=extractor, recipe=recipe)

        base = self.base and replace(self.base, name=network(self.base.name))
        return replace(self.with_sets(map(changed, self.sets)), base=base)

    def to_share(self, folder: Path | None) -> "RunMetadata":
        """Without absolute paths. They become relative to `folder`, or without one are left out."""

        def relative(name: str) -> str | None:
            path = Path(name)
            if not path.is_absolute():
                return None if folder is None and urls.is_url(name) else name
            # A way that leads through the root would spell out the absolute path.
            if folder is None or path.parts[:2] != folder.parts[:2]:
                return None
            return Path(os.path.relpath(path, folder)).as_posix()

        return replace(self._with_paths(relative), init=None)

    def seen_from(self, folder: Path) -> "RunMetadata":
        """With the relative paths of `to_share` made absolute again."""

        def absolute(name: str) -> str:
            return os.path.normpath(folder / name) if name.startswith("../") else name

        return self._with_paths(absolute)


def digest_of(words: Sequence[str], special: SpecialTokens) -> str:
    content = [*words] if special == SpecialTokens() else [*words, special]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _hash(image: ImageId) -> int:
    name = re.sub(f"{IMAGE_EXTENSION}$", "", str(image)).casefold()
    if numbered := _NUMBERED.fullmatch(name):
        name = numbered[1]
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def hashes_of(images: Iterable[ImageId]) -> Hashes:
    """The form in which a model remembers its training images."""
    return np.array([_hash(image) for image in images], np.uint64)


History = list[dict[str, Any]]  # a line of metrics for each epoch


@dataclass(frozen=True)
class PartEpoch:
    """How far an epoch had come when it was saved."""

    batches: int = 0
    tokens: int = 0
    loss: float = 0.0  # summed over the tokens
    seconds: float = 0.0
    tallies: dict[str, float] = field(default_factory=dict)  # the sums of self-critical training


@dataclass(frozen=True)
class Progress:
    history: History
    part: PartEpoch | None = None
    checksums: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Line:
    epoch: int
    step: int
    best: bool


def with_start(history: History) -> History:
    """The lines, after that of epoch 0 if the run started from another's weights."""
    if history and "start" in history[0]:
        return [history[0]["start"], *history]
    return history


def best_epoch(history: History) -> dict[str, Any]:
    """The line of the last epoch that improved on all before it. That can be epoch 0."""
    return next(line for line in reversed(with_start(history)) if line["best"])


def check_history(history: Any, origin: object) -> History:
    validate(list[_Line], history, origin)
    lines = validate(list[_Line], with_start(history), origin)
    if lines and not lines[0].best:
        raise MmcapError(f"{origin} has changed: its first epoch is not marked best.")
    return history
