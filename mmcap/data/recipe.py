"""The record of how features were extracted, by which new photographs get the same treatment."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from mmcap.base.schema import validate
from mmcap.base.stored import read_versioned, write_versioned

VERSION = 1
FILE, _KIND = "extractor.json", "feature folder"
Side = Annotated[int, Field(ge=32, le=2048)]


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


@dataclass(frozen=True)
class Recipe:
    """The defaults are part of the stored formats: they are what a bare name stands for."""

    backbone: str
    detector: str | None = None
    boxes: Literal["given", "ground truth"] | None = None  # from a file, in place of a detector
    size: Side = 224  # the photograph is squashed to this square, by bicubic resampling
    detector_size: Side = 320  # and that square is resampled to this one
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.5
    max_objects: PositiveInt = 7
    digests: dict[str, str] = field(default_factory=dict)  # SHA-256 of each network's weights

    @property
    def name(self) -> str:
        return "+".join(filter(None, (self.backbone, self.detector, self.boxes and "boxes")))

    @staticmethod
    def named(name: str | None) -> "Recipe | None":
        """The recipe of "BACKBONE" or "BACKBONE+DETECTOR", where these are names on the hub."""
        backbone, _, detector = (name or "").partition("+")
        if is_hub_name(backbone) and (not detector or is_hub_name(detector)):
            return Recipe(backbone, detector or None)
        return None

    def matches(self, other: "Recipe", objects: bool) -> bool:
        """Whether both give the same image vectors, and if asked, the same kind of objects."""

        def same(role: str, size: str) -> bool:
            if role in self.digests and role in other.digests:
                ours, theirs = self.digests[role], other.digests[role]
            else:
                ours, theirs = (str(getattr(one, role)).casefold() for one in (self, other))
            return (ours, getattr(self, size)) == (theirs, getattr(other, size))

        # Boxes from a file are the user's choice, and are pooled from the same backbone.
        detected = objects and self.detector is not None and other.detector is not None
        return same("backbone", "size") and (not detected or same("detector", "detector_size"))

    def save(self, folder: Path) -> None:
        write_versioned(folder / FILE, _KIND, VERSION, asdict(self))

    @staticmethod
    def beside(features: Path) -> "Recipe | None":
        """The recipe of a folder that `mmcap extract` wrote, or of one of its arrays."""
        own = features.name in ("features.npy", "objects.npz")
        if not (path := (features.parent if own else features) / FILE).is_file():
            return None
        return validate(Recipe, read_versioned(path, _KIND, VERSION), path)
