"""GroundedTranslation's data: a folder for each language, of line-aligned text or `dataset.h5`."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base import limits
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.base.files import listing, read_aligned, read_names
from mmcap.data.containers import open_hdf5, read_whole, strings
from mmcap.data.names import language_code
from mmcap.ingest.readers.finding import named
from mmcap.ingest.records import Corpus, ReadOptions, Record, merge_records

_SPLITS = ("train", "val", "test")  # the order of the columns of vgg_feats.mat
FILES = r"(train|val|test)_images|dataset\.h5"


def _read_text(folder: Path, lang: str, encoding: str | None) -> Corpus:
    records = []
    for split in _SPLITS:
        for list_file in named(folder, f"{split}_images"):
            images = read_names(list_file, encoding)
            files = sorted(named(folder, rf"{split}\.\d+"), key=lambda file: int(file.suffix[1:]))
            columns = [read_aligned(file, len(images), list_file.name, encoding) for file in files]
            records += [
                Record(image, split, {lang: [lines[row] for lines in columns]})
                for row, image in enumerate(images)
            ]
    return Corpus(records, None, next(iter(named(folder, r"vgg_feats\.mat")), None))


def _numbered(group: Any) -> list[str]:
    return sorted(group, key=lambda counter: (len(counter), counter))


def _read_hdf5(path: Path, lang: str) -> Corpus:
    """The file stores no names, so an image's id is its place, as in `val/000012`."""
    records, has_features = [], False
    with open_hdf5(path) as file:
        for split in (name for name in (*_SPLITS, "restval") if name in file):
            for image in (f"{split}/{counter}" for counter in _numbered(file[split])):
                where = f"{image}/descriptions in {path}"
                texts = strings(read_whole(file[image]["descriptions"], where), where)
                limits.check_caption(max(texts, key=len, default=""), where)
                records.append(Record(image, split, {lang: texts}))
                has_features |= "img_feats" in file[image]
    return Corpus(records, None, path if has_features else None)


def _read_language(path: Path, lang: str, encoding: str | None) -> Corpus:
    if path.is_file():
        return _read_hdf5(path, lang)
    if named(path, r"(train|val|test)_images"):
        return _read_text(path, lang, encoding)
    return _read_hdf5(named(path, r"dataset\.h5")[0], lang)


def _check_aligned(first: Corpus, other: Corpus) -> None:
    """Two dataset.h5 files are matched by position only, which their features can confirm."""
    if not (first.features and other.features):
        warn("the languages are joined by position, and have no features to confirm that")
        return
    with open_hdf5(first.features) as ours, open_hdf5(other.features) as theirs:
        for image in (f"{record.id}/img_feats" for record in first.records + other.records):
            pair = [read_whole(file[image], image) for file in (ours, theirs) if image in file]
            if len(pair) < 2 or not np.allclose(pair[0], pair[1], atol=1e-4):
                raise MmcapError(
                    f"{first.features} and {other.features} differ in {image}, so they do not "
                    "hold the same images in the same order. Make both from the same image lists."
                )


def _language_of(folder: Path) -> str | None:
    """The language in a name such as iaprtc12_ger."""
    ending = re.split(r"[_.-]", folder.resolve().name.lower())[-1]
    code = language_code(ending)
    return code if code != ending or code in ("en", "de", "fr", "cs") else None


def read(path: Path, options: ReadOptions) -> Corpus:
    """PATH is one language's folder or dataset.h5, or a folder of such folders."""
    if path.is_file() or named(path, FILES):
        folder = path.parent if path.is_file() else path
        return _read_language(path, options.lang or _language_of(folder) or "en", options.encoding)
    folders = [folder for folder in listing(path) if folder.is_dir() and named(folder, FILES)]
    languages = {_language_of(folder): folder for folder in folders}
    if not folders or None in languages or len(languages) < len(folders):
        raise MmcapError(
            f"{path} needs train_images and train.1, or dataset.h5, or one folder of those for "
            "each language, named like iaprtc12_eng and iaprtc12_ger."
        )
    first, *others = (
        _read_language(folder, str(lang), options.encoding) for lang, folder in languages.items()
    )
    if not named(folders[0], r"(train|val|test)_images"):
        for other in others:
            _check_aligned(first, other)
    records = merge_records(corpus.records for corpus in (first, *others))
    return Corpus(records, None, first.features)
