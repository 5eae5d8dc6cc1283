"""The prepared data set on disk, with the recipe by which its features were extracted."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, StrictInt, StrictStr

from mmcap.data.captions import ImageId
from mmcap.data.containers import open_npy
from mmcap.data.rows import OBJECT_COLUMNS, Item, offsets_of
from mmcap.io.console import note
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.io.files import PathLike, open_folder, parse_json, read_versioned
from mmcap.io.validation import Many, validate
from mmcap.io.writing import write_versioned

_RECIPE_VERSION = 2
RECIPE_FILE, _RECIPE_KIND = "extractor.json", "feature folder"
Side = Annotated[int, Field(ge=32, le=2048)]
Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]  # in Pillow's order
# The mean and the deviation of red, green and blue, for values from 0 to 1
Colours = tuple[tuple[float, float, float], tuple[PositiveFloat, PositiveFloat, PositiveFloat]]


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


@dataclass(frozen=True)
class Recipe:
    """The defaults are part of the stored formats: they are what a bare name stands for."""

    backbone: str
    detector: str | None = None
    boxes: Literal["given", "ground truth"] | None = None  # from a file, in place of a detector
    size: Side = 224  # the side of the square that the backbone sees
    detector_size: Side = 320  # and that square is resampled to this one
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.5
    max_objects: PositiveInt = 7
    digests: dict[str, str] = field(default_factory=dict)  # SHA-256 of each network's weights
    # Version 2 adds the rest. With `crop_from`, the photograph's shorter side is resized to that
    # length, and the square is cut from the centre. Otherwise the photograph is squashed into it.
    crop_from: Side | None = None
    resample: Filter = "bicubic"
    colours: dict[str, Colours] = field(default_factory=dict)  # where not a network's usual ones

    @property
    def version(self) -> int:
        """The earliest version of the format that can hold this recipe."""
        return 2 if self.crop_from or self.resample != "bicubic" or self.colours else 1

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
            same_colours = self.colours.get(role) == other.colours.get(role)
            return ours == theirs and getattr(self, size) == getattr(other, size) and same_colours

        if (self.crop_from, self.resample) != (other.crop_from, other.resample):
            return False
        # Boxes from a file are the user's choice, and are pooled from the same backbone.
        detected = objects and self.detector is not None and other.detector is not None
        return same("backbone", "size") and (not detected or same("detector", "detector_size"))

    def save(self, folder: Path) -> None:
        write_versioned(folder / RECIPE_FILE, _RECIPE_KIND, self.version, asdict(self))

    @staticmethod
    def beside(features: Path) -> "Recipe | None":
        """The recipe of a folder that `mmcap extract` wrote, or of one of its arrays."""
        own = features.name in ("features.npy", "objects.npz")
        if not (path := (features.parent if own else features) / RECIPE_FILE).is_file():
            return None
        return validate(Recipe, read_versioned(path, _RECIPE_KIND, _RECIPE_VERSION), path)


VERSION = 3
KIND = "data set"
MANIFEST = "manifest.json"
CAPTIONS = "captions.jsonl"
_AXES = {
    "image": 2,
    "sentence": 2,
    "object_offsets": 1,
    "object_features": 2,
    "object_boxes": 2,
    "object_scores": 1,
    "object_labels": 1,
}


@dataclass(frozen=True)
class Origin:
    """What is known of where the features came from."""

    extractor: str | None = None
    by_position: bool = False  # joined to the images without ids
    ground_truth_boxes: bool = False
    recipe: Recipe | None = None  # if `mmcap extract` made them
    from_text: bool = False  # `mmcap embed` made them from each image's first caption


class SplitOwner(Protocol):
    """What a split knows of its data set."""

    @property
    def path(self) -> Path | str: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def arrays(self) -> Mapping[str, np.ndarray]: ...


@dataclass(frozen=True)
class _SplitEntry:
    name: str
    images: PositiveInt
    captions: dict[str, NonNegativeInt]


@dataclass(frozen=True)
class _ArrayEntry:
    shape: tuple[NonNegativeInt, ...]


@dataclass(frozen=True)
class _Manifest:
    fingerprint: str
    splits: list[_SplitEntry]
    arrays: dict[str, _ArrayEntry]
    digests: dict[str, str] = field(default_factory=dict)
    origin: Origin = Origin()


@dataclass(frozen=True)
class _Line:
    id: StrictInt | StrictStr
    captions: dict[str, list[str]]


@dataclass(frozen=True)
class Split:
    """The images of one split. `rows` are their rows in the data set's arrays."""

    name: str
    ids: list[ImageId]
    rows: np.ndarray
    texts: list[dict[str, list[str]]]
    data: SplitOwner

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:
        return self.data.arrays

    def captions(self, lang: str) -> list[list[str]]:
        """Every image's captions in one language."""
        pairs = zip(self.ids, self.texts, strict=True)
        if lacking := [image for image, text in pairs if not text.get(lang)]:
            languages = sorted({code for text in self.texts for code in text})
            raise MmcapError(
                f"the {self.name} split has no {lang!r} captions for {some(lacking, 3)}. "
                + (f"Its languages are: {some(languages, 20)}." if languages else "")
                + ("" if languages else "It can be captioned with `mmcap generate`.")
            )
        return [text[lang] for text in self.texts]

    def having(self, *languages: str) -> "Split":
        """The images with captions in all these languages. If none has, `captions` will say so."""
        kept = [n for n, text in enumerate(self.texts) if all(map(text.get, languages))]
        if len(kept) in (0, len(self)):
            return self
        note(
            f"using the {len(kept):,} of {len(self):,} {self.name} images that have captions in "
            f"{' and '.join(languages)}"
        )
        return self.only(kept)

    def with_captions(self, lang: str, captions: Sequence[Sequence[str]]) -> "Split":
        """The split with other sentences in this language."""
        texts = [text | {lang: list(new)} for text, new in zip(self.texts, captions, strict=True)]
        return replace(self, texts=texts)

    def only(self, kept: list[int]) -> "Split":
        ids, texts = [self.ids[n] for n in kept], [self.texts[n] for n in kept]
        return replace(self, ids=ids, rows=self.rows[kept], texts=texts)


def _read_manifest(folder: Path) -> tuple[dict[str, Any], _Manifest]:
    content = open_folder(folder / MANIFEST, KIND, VERSION)
    return content, validate(_Manifest, content, folder / MANIFEST)


def own_files(folder: Path) -> set[str]:
    """The names of a data set's files. Only its manifest has to be intact."""
    arrays = _read_manifest(folder)[1].arrays
    return {MANIFEST, CAPTIONS, *(f"{name}.npy" for name in arrays if name in _AXES)}


class Store:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).resolve()
        self.manifest, entries = _read_manifest(Path(path))
        self._entries = entries
        self.fingerprint, self.origin = entries.fingerprint, entries.origin
        self.split_names = [split.name for split in entries.splits]
        self.languages = sorted({lang for split in entries.splits for lang in split.captions})
        self.arrays = {name: self._open(name) for name in _AXES if name in entries.arrays}
        self._check_rows()
        # Like the mapped arrays, the captions stay as they are now if the data set is replaced.
        try:
            self._captions = (self.path / CAPTIONS).read_bytes()
        except OSError as error:
            raise self._damaged(CAPTIONS, error.strerror) from error

    def verify(self, largest: float = math.inf) -> None:
        """Check the digest of each file that has at most `largest` bytes."""
        for name in [CAPTIONS, *(f"{array}.npy" for array in self.arrays)]:
            path, expected = self.path / name, self._entries.digests.get(name)
            if expected is None or path.stat().st_size > largest:
                continue
            with path.open("rb") as file:
                if not hashlib.file_digest(file, "sha256").hexdigest().startswith(expected):
                    raise self._damaged(name, "it has changed since it was prepared")

    def _damaged(self, file: str, cause: object) -> MmcapError:
        return MmcapError(f"{self.path / file} is damaged ({cause}). Prepare the data set again.")

    def _open(self, name: str) -> np.ndarray:
        try:
            array = open_npy(self.path / f"{name}.npy")
        except MmcapError as error:
            raise self._damaged(f"{name}.npy", error.__cause__ or error) from error
        declared = self._entries.arrays[name].shape
        if array.shape != declared or array.ndim != _AXES[name] or array.dtype.kind not in "fiu":
            raise self._damaged(f"{name}.npy", "it is not what the manifest describes")
        return array

    def _check_rows(self) -> None:
        images, objects = sum(split.images for split in self._entries.splits), -1
        if (offsets := self.arrays.get("object_offsets")) is not None:
            if len(offsets) != images + 1 or (np.diff(offsets, prepend=0) < 0).any():
                raise self._damaged("object_offsets.npy", "it does not rise once for each image")
            objects = offsets[-1]
        for name in self.arrays.keys() - {"object_offsets"}:
            if len(self.arrays[name]) != (objects if name.startswith("object_") else images):
                raise self._damaged(f"{name}.npy", "it has the wrong number of rows")

    @property
    def summary(self) -> dict[str, str]:
        """Enough to tell a user how another data set differs from this one."""
        summary = {}
        for split in self._entries.splits:
            summary[f"{split.name} images"] = f"{split.images:,}"
            summary |= {f"{split.name} {k} captions": f"{n:,}" for k, n in split.captions.items()}
        summary |= {f"shape of {name}": str(array.shape) for name, array in self.arrays.items()}
        return summary | {f"content of {k}": digest for k, digest in self._entries.digests.items()}

    def split(self, name: str) -> Split:
        start = 0
        for entry in self._entries.splits:
            if entry.name == name:
                return self._read_split(name, start, start + entry.images)
            start += entry.images
        raise unknown(f"split of {self.path}", name, self.split_names)

    def all_splits(self) -> list[Split]:
        return [self.split(name) for name in self.split_names]

    def _read_split(self, name: str, start: int, stop: int) -> Split:
        try:
            raw = islice(BytesIO(self._captions), start, stop)
            parsed = [parse_json(line.decode(), "a line") for line in raw]
            lines = validate(Many[_Line], parsed, "a line")
        except (ValueError, MmcapError) as error:
            raise self._damaged(CAPTIONS, error) from error
        if len(lines) != stop - start:
            raise self._damaged(CAPTIONS, "it ends early")
        ids, texts = [line.id for line in lines], [line.captions for line in lines]
        return Split(name, ids, np.arange(start, stop), texts, self)


@dataclass(frozen=True)
class _Loose:
    arrays: Mapping[str, np.ndarray]
    origin: Origin
    path: Path | str = "the given images"
    fingerprint: str = ""


def loose_split(
    items: Sequence[Item], texts: list[dict[str, list[str]]], origin: Origin | None = None
) -> Split:
    """Each item has what the first has of "image" and of the objects' columns."""
    arrays, first = {}, items[0]
    if "image" in first:
        arrays["image"] = np.stack([item["image"] for item in items])
    if "features" in first:
        arrays["object_offsets"] = offsets_of([len(item["features"]) for item in items])
        for name in filter(first.__contains__, OBJECT_COLUMNS):
            arrays[f"object_{name}"] = np.concatenate([item[name] for item in items])
    rows = np.arange(len(items))
    return Split("given", [*range(len(items))], rows, texts, _Loose(arrays, origin or Origin()))


def without_image_vectors(split: Split) -> Split:
    """The split with only its objects, whose mean then stands in for each image."""
    data = split.data
    arrays = {name: array for name, array in data.arrays.items() if name != "image"}
    return replace(split, data=_Loose(arrays, data.origin, data.path, data.fingerprint))
