"""Karpathy's `dataset_*.json`. An image's id is its `cocoid` if it has one, else its file name."""

from dataclasses import dataclass, field
from pathlib import Path

from mmcap.base.errors import MmcapError, some
from mmcap.base.files import read_json
from mmcap.base.schema import Many, validate
from mmcap.data.names import split_name
from mmcap.ingest.readers.finding import named, one_file
from mmcap.ingest.records import Corpus, ReadOptions, Record

FILES = r"dataset.*\.json(\.gz)?"


@dataclass(frozen=True)
class _Sentence:
    raw: str = ""
    tokens: Many[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Image:
    filename: str
    sentences: Many[_Sentence] = field(default_factory=list)
    split: str | None = None
    imgid: int | None = None
    cocoid: int | None = None


@dataclass(frozen=True)
class _File:
    images: Many[_Image]


def _record(image: _Image, options: ReadOptions) -> Record:
    split = split_name(image.split) if image.split else None
    tokenised = options.tokens and split in ("train", "restval")  # references stay raw
    texts = [
        (" ".join(s.tokens) or s.raw) if tokenised else (s.raw or " ".join(s.tokens))
        for s in image.sentences
    ]
    name = image.filename if image.cocoid is None else image.cocoid
    return Record(name, split, {options.language: texts}, image.filename, image.imgid)


def read(path: Path, options: ReadOptions) -> Corpus:
    file = one_file(path, FILES, "dataset_coco.json")
    images = validate(_File, read_json(file, options.encoding), file).images
    unsplit = [image.filename for image in images if not image.split]
    if 0 < len(unsplit) < len(images):
        raise MmcapError(f"{file} has no split for {some(unsplit)}. Give all images one, or none.")
    # Some programs pick a matrix's column by imgid and others by position, so both must agree.
    shifted = [image.filename for row, image in enumerate(images) if image.imgid not in (None, row)]
    return Corpus(
        [_record(image, options) for image in images],
        f"in {file.name}, the imgid of {shifted[0]} is not its position" if shifted else None,
        next(iter(named(path, r"vgg_feats\.mat")), None) if path.is_dir() else None,
    )
