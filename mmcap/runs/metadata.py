"""The content of `run.json`: what a run knows of its inputs and its origin."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from mmcap.data.profile import Profile
from mmcap.data.recipe import Recipe
from mmcap.text.tokenizer import Tokenizer


def without_folders(name: str | None) -> str | None:
    """The last part of an absolute path. Any other name stays."""
    return Path(name).name if name and Path(name).is_absolute() else name


@dataclass(frozen=True)
class TrainedOn:
    path: str
    fingerprint: str
    summary: dict[str, str] = field(default_factory=dict)
    extractor: str | None = None
    recipe: Recipe | None = None

    def without_paths(self) -> "TrainedOn":
        """A network in a local folder keeps its name, and its digest still identifies it."""
        recipe, extractor = self.recipe, self.extractor
        if recipe is not None:
            backbone, detector = map(without_folders, (recipe.backbone, recipe.detector))
            recipe = replace(recipe, backbone=str(backbone), detector=detector)
        if extractor is not None:
            extractor = "+".join(str(without_folders(part)) for part in extractor.split("+"))
        return replace(self, path="", extractor=extractor, recipe=recipe)


@dataclass(frozen=True)
class RunMetadata:
    data: TrainedOn
    widths: dict[str, PositiveInt]
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    profiles: dict[Literal["image", "objects"], Profile] = field(default_factory=dict)
    more_data: list[TrainedOn] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)  # what it was trained to write from what
    tokenizer: Tokenizer | None = None  # runs from before version 3 have none, and use ptb
    vocabulary_digest: str | None = None
    init: str | None = None  # the run whose weights it started from
    weights_from: list[int] = field(default_factory=list)  # a packed run's epochs, if not the best

    @property
    def sets(self) -> list[TrainedOn]:
        return [self.data, *self.more_data]

    def without_paths(self) -> "RunMetadata":
        first, *more = (one.without_paths() for one in self.sets)
        return replace(self, data=first, more_data=more, init=None)

    @property
    def image_is_mean(self) -> bool:
        """Whether the mean of the objects stood in for the image vector throughout training."""
        shapes = {key for one in self.sets for key in one.summary}
        has_objects, has_images = "shape of object_features" in shapes, "shape of image" in shapes
        return "image" in self.widths and has_objects and not has_images


def digest_of(words: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(list(words)).encode()).hexdigest()[:16]
