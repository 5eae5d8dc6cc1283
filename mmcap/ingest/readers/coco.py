"""COCO's captions JSON, and its `image_info` files of images without captions."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmcap.base.console import note
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import read_json
from mmcap.base.schema import Many, validate
from mmcap.data.names import ImageId, split_name
from mmcap.ingest.readers.finding import named
from mmcap.ingest.records import Corpus, ReadOptions, Record

_FILE = r"(captions|image_info)_(?P<split>[a-z-]+)(?P<year>\d*)[^.]*\.json(\.gz)?"


@dataclass(frozen=True)
class Image:
    id: ImageId
    file_name: str | int | None = None
    width: int | None = None
    height: int | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        if self.width is None or self.height is None or min(self.width, self.height) < 1:
            return None
        return self.width, self.height


@dataclass(frozen=True)
class _Annotation:
    image_id: ImageId
    caption: str
    is_rejected: bool | None = False  # VizWiz marks spam with this
    is_precanned: bool | None = False  # and with this, its stock sentence for unusable photographs


@dataclass(frozen=True)
class _File:
    images: Many[Image] = field(default_factory=list)
    annotations: Many[_Annotation] = field(default_factory=list)


def _distinct_images(path: Path, images: list[Image]) -> dict[str, Image]:
    """Some converters list an image once for each of its captions."""
    distinct: dict[str, Image] = {}
    for image in images:
        first = distinct.setdefault(str(image.id), image)
        if first.file_name != image.file_name:
            raise MmcapError(
                f"{path} uses an id twice: {image.id} is both {first.file_name} and "
                f"{image.file_name}. Give each image an id of its own."
            )
    return distinct


def _read_file(path: Path, options: ReadOptions) -> list[Record]:
    content = validate(_File, read_json(path, options.encoding), path)
    images = _distinct_images(path, content.images)
    captions: dict[str, list[str]] = {}
    excluded = 0
    for annotation in content.annotations:
        own = captions.setdefault(str(annotation.image_id), [])
        if annotation.is_rejected or annotation.is_precanned:
            excluded += 1
        else:
            own.append(annotation.caption)
        if not content.images or options.as_references:
            images.setdefault(str(annotation.image_id), Image(annotation.image_id))
    if strangers := sorted(captions.keys() - images.keys()):
        raise MmcapError(
            f"{path} has captions for ids that are not among its images: {some(strangers)}. "
            "Add those images, or remove their captions."
        )
    if excluded:
        note(
            f"{path.name}: left out {excluded:,} captions that are marked is_rejected or "
            "is_precanned, as VizWiz does"
        )
    return [
        Record(
            image.id,
            None,
            {options.language: captions.get(key, [])},
            None if image.file_name is None else str(image.file_name),
            size=image.size,
            excluded=captions.get(key) == [],
        )
        for key, image in images.items()
    ]


def _splits_of(files: list[Path]) -> dict[Path, str]:
    """The split in each file's name. A year stays in it only if it is not the captions' year."""
    names = {file: match for file in files if (match := re.fullmatch(_FILE, file.name.lower()))}
    years = {match["year"] for match in names.values() if match[1] == "captions"}
    if len(years) > 1:
        raise MmcapError(
            f"{files[0].parent} has captions of the years {some(sorted(years))}, which put the "
            "same images in different splits. Keep one year's files in a folder of their own."
        )
    return {
        file: split_name(match["split"].replace("-", "_"))
        + ("" if match["year"] in years else match["year"])
        for file, match in names.items()
    }


def files_in(folder: Path) -> list[Path]:
    """COCO's files in a folder, or in its subfolder `annotations`."""
    inner = [path for path in named(folder, "annotations") if path.is_dir()]
    return named(inner[0] if inner else folder, _FILE)


def read(path: Path, options: ReadOptions) -> Corpus:
    """One file has no splits. Of several, each is the split in its name."""
    files = files_in(path) if path.is_dir() else [path]
    if not files:
        raise MmcapError(f"{path} has no file such as captions_train2017.json. Name the file.")
    if len(files) == 1:
        return Corpus(_read_file(files[0], options), disorder=None)
    return Corpus(
        [
            replace(record, split=split)
            for file, split in _splits_of(files).items()
            for record in _read_file(file, options)
        ]
    )
