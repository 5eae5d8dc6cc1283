"""COCO's captions JSON, and its `image_info` files of images without captions."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import PositiveInt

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
    file_name: str | None = None
    width: PositiveInt | None = None
    height: PositiveInt | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None


@dataclass(frozen=True)
class _Annotation:
    image_id: ImageId
    caption: str


@dataclass(frozen=True)
class _File:
    images: Many[Image] = field(default_factory=list)
    annotations: Many[_Annotation] = field(default_factory=list)


def _read_file(path: Path, lang: str) -> list[Record]:
    content = validate(_File, read_json(path), path)
    captions: dict[str, list[str]] = {}
    for annotation in content.annotations:
        captions.setdefault(str(annotation.image_id), []).append(annotation.caption)
    images = content.images or list(dict.fromkeys(Image(a.image_id) for a in content.annotations))
    if strangers := sorted(captions.keys() - {str(image.id) for image in images}):
        raise MmcapError(
            f"{path} has captions for ids that are not among its images: {some(strangers)}. "
            "Add those images, or remove their captions."
        )
    return [
        Record(i.id, None, {lang: captions.get(str(i.id), [])}, i.file_name, size=i.size)
        for i in images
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


def read(path: Path, options: ReadOptions) -> Corpus:
    """One file has no splits. Of several, each is the split in its name."""
    files = [path]
    if path.is_dir():
        files = named(next(iter(named(path, "annotations")), path), _FILE)
    if not files:
        raise MmcapError(f"{path} has no file such as captions_train2017.json. Name the file.")
    if len(files) == 1:
        return Corpus(_read_file(files[0], options.language), disorder=None)
    return Corpus(
        [
            replace(record, split=split)
            for file, split in _splits_of(files).items()
            for record in _read_file(file, options.language)
        ]
    )
