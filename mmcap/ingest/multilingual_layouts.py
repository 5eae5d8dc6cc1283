"""The published layouts with several languages: Multi30K, IAPR-TC12 and GroundedTranslation."""

import html
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from mmcap.data.captions import language_code, split_name
from mmcap.data.containers import open_hdf5, read_whole, strings
from mmcap.ingest.paths import check_folder, named, refuse_pipe
from mmcap.ingest.records import Corpus, ReadOptions, Record, merge_records
from mmcap.ingest.splits import listed_splits
from mmcap.io import limits
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.io.files import decode, listing, read_aligned, read_bytes, read_names

_MULTI30K_FILE = re.compile(
    r"(?P<split>[^.]+)(?:\.(?P<number>\d+))?\.(?P<lang>[a-z]{2,3})(?:\.gz)?", re.IGNORECASE
)
IAPR_FOLDERS = r"annotations_complete_[a-z]{3}"
# A description ends at the next tag, whichever that is, since closing tags go missing.
_DESCRIPTION = re.compile(r"<description>((?:[^<]|<(?![/a-z]))*)", re.IGNORECASE)
_SPLITS = ("train", "val", "test")  # the order of the columns of vgg_feats.mat
GROUNDED_FILES = r"(train|val|test)_images|dataset\.h5"


def _find_task(path: Path, task: int | None) -> Path:
    names = [f"task{task}"] if task else ["task1", "task2"]
    for root in (path, path / "data"):
        found = [root / name for name in names if (root / name / "raw").is_dir()]
        if len(found) > 1:
            raise MmcapError(
                f"{path} holds both tasks. Pass --task 1 for the translations, "
                "or --task 2 for the independent descriptions."
            )
        if found:
            return found[0]
    if (path / "raw").is_dir() and (not task or path.resolve().name == names[0]):
        return path
    raise MmcapError(f"{path} holds no {' or '.join(names)}, with raw/ and image_splits/ inside.")


def _find_captions(raw: Path) -> dict[str, dict[tuple[str, int], Path]]:
    """Caption files by split, then by language and number. Of `x` and `x.gz`, `x` is read."""
    files: dict[str, dict[tuple[str, int], Path]] = {}
    for file in sorted(raw.iterdir()):
        if match := _MULTI30K_FILE.fullmatch(file.name):
            key = (match["lang"].lower(), int(match["number"] or 0))
            files.setdefault(match["split"].lower(), {}).setdefault(key, file)
        elif not file.name.startswith("."):
            note(f"skipped {file}: it is not named SPLIT.LANG or SPLIT.N.LANG")
    return files


def _find_images(folder: Path, split: str) -> Path:
    for file in sorted(folder.glob("*")):
        if file.name.lower() in (f"{split}.txt", f"{split}_images.txt"):
            return file
    raise MmcapError(
        f"{folder} has no {split}.txt or {split}_images.txt to name that split's images."
    )


def read_multi30k(path: Path, options: ReadOptions) -> Corpus:
    """Read every language that is there. `options.lang` only has to be among them."""
    task = _find_task(path, options.task)
    splits = _find_captions(task / "raw")
    languages = sorted({lang for files in splits.values() for lang, _ in files})
    if options.lang and options.lang not in languages:
        raise unknown("language", options.lang, languages)
    records = []
    for split, files in splits.items():
        listing = _find_images(task / "image_splits", split)
        images = [re.sub(r"#\d+$", "", name) for name in read_names(listing, options.encoding)]
        captions: list[dict[str, list[str]]] = [{} for _ in images]
        for (lang, _), file in sorted(files.items()):
            lines = read_aligned(file, len(images), listing.name, options.encoding)
            for row, line in enumerate(lines):
                if not line:
                    raise MmcapError(f"{file}, line {row + 1}: {images[row]} has an empty caption.")
                captions[row].setdefault(lang, []).append(line)
        name = split_name(split)
        records += [Record(image, name, text) for image, text in zip(images, captions, strict=True)]
    return Corpus(records)


def _iapr_id(name: str) -> str:
    return f"{PureWindowsPath(name).stem}.jpg"


def _describe(document: str, all_clauses: bool) -> list[str]:
    """The clauses of a description are about different things, so they make one caption."""
    match = _DESCRIPTION.search(document)
    clauses = html.unescape(match[1] if match else "").split(";")
    clauses = [" ".join(clause.split()) for clause in clauses if clause.strip()]
    return ["; ".join(clauses)] if all_clauses and clauses else clauses[:1]


def _read_iapr_language(folder: Path, options: ReadOptions) -> list[Record]:
    code = folder.name.rpartition("_")[2]
    parts = [part for part in listing(folder) if part.is_dir()]
    files = [file for part in parts for file in named(part, rf"\d+\.{code}")]
    files.sort(key=lambda file: int(file.stem))
    documents = (decode(read_bytes(x, limits.IMAGE_TEXT), x, options.encoding) for x in files)
    texts = [_describe(document, options.all_clauses) for document in documents]
    if empty := [file.name for file, own in zip(files, texts, strict=True) if not own]:
        note(f"{folder.name} has no description in {some(empty)}")
    return [
        Record(_iapr_id(file.name), None, {language_code(code): own})
        for file, own in zip(files, texts, strict=True)
    ]


def read_iapr(path: Path, options: ReadOptions) -> Corpus:
    """Read a file of loose XML for each image and language, and the published split lists."""
    check_folder(path, "annotations_complete_eng")
    if not (folders := named(path, IAPR_FOLDERS)):
        raise MmcapError(f"{path} holds no folder such as annotations_complete_eng.")
    records = merge_records(_read_iapr_language(folder, options) for folder in folders)
    lists = {}
    for file in named(path, r"iaprtc12_[a-z]+_list\.txt"):
        images = list(map(_iapr_id, read_names(file, options.encoding)))
        lists[split_name(file.name.split("_")[1])] = (file, images)
    return Corpus(listed_splits(records, lists) if lists else records)


def _read_grounded_text(folder: Path, lang: str, encoding: str | None) -> Corpus:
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


def _read_grounded_language(path: Path, lang: str, encoding: str | None) -> Corpus:
    if path.is_file():
        return _read_hdf5(path, lang)
    if named(path, r"(train|val|test)_images"):
        return _read_grounded_text(path, lang, encoding)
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


def read_groundedtranslation(path: Path, options: ReadOptions) -> Corpus:
    """PATH is one language's folder or dataset.h5, or a folder of such folders."""
    refuse_pipe(path)
    if path.is_file() or named(path, GROUNDED_FILES):
        folder = path.parent if path.is_file() else path
        return _read_grounded_language(
            path, options.lang or _language_of(folder) or "en", options.encoding
        )
    folders = [
        folder for folder in listing(path) if folder.is_dir() and named(folder, GROUNDED_FILES)
    ]
    languages = {_language_of(folder): folder for folder in folders}
    if not folders or None in languages or len(languages) < len(folders):
        raise MmcapError(
            f"{path} needs train_images and train.1, or dataset.h5, or one folder of those for "
            "each language, named like iaprtc12_eng and iaprtc12_ger."
        )
    first, *others = (
        _read_grounded_language(folder, str(lang), options.encoding)
        for lang, folder in languages.items()
    )
    if not named(folders[0], r"(train|val|test)_images"):
        for other in others:
            _check_aligned(first, other)
    records = merge_records(corpus.records for corpus in (first, *others))
    return Corpus(records, None, first.features)
