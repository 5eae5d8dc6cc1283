"""The references for `mmcap score`, from a data set, COCO JSON, a table or line-aligned text."""

from collections.abc import Sequence
from pathlib import Path

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some, unknown
from mmcap.base.files import read_aligned, read_lines
from mmcap.data.names import ImageId, split_name
from mmcap.data.store import Dataset
from mmcap.ingest.prepare import read_corpus
from mmcap.ingest.readers.table import is_table
from mmcap.ingest.records import ReadOptions
from mmcap.ingest.results import is_json, read_entries

ByImage = dict[ImageId, list[str]]
Splits = dict[str, dict[ImageId, dict[str, list[str]]]]  # captions by split, image and language

_UNSPLIT = ""


def _splits_of(path: Path, lang: str | None) -> Splits:
    if path.is_dir():
        return {s.name: dict(zip(s.ids, s.texts, strict=True)) for s in Dataset(path).all_splits()}
    splits: Splits = {}
    for record in read_corpus("table", path, ReadOptions(lang)).records:
        splits.setdefault(record.split or _UNSPLIT, {})[record.id] = record.captions
    return splits


def _guess_split(splits: Splits, results: object, ids: Sequence[ImageId] | None, lines: int) -> str:
    """The split that holds most of the ids or, for plain text, the only one of that length."""
    if ids is not None or len(splits) == 1:
        given = set(map(str, ids or ()))
        return max(splits, key=lambda name: len(given.intersection(map(str, splits[name]))))
    if len(fitting := [name for name, images in splits.items() if len(images) == lines]) != 1:
        listed = some((f"{name} ({len(images):,})" for name, images in splits.items()), 10)
        raise MmcapError(
            f"which split do the {lines:,} lines of {results} describe? Pass --split: {listed}."
        )
    return fitting[0]


def _in_language(
    images: dict[ImageId, dict[str, list[str]]], lang: str | None, where: str
) -> tuple[ByImage, str]:
    languages = sorted({code for captions in images.values() for code in captions})
    if lang is None and len(languages) > 1:
        warn(f"scoring in English; --lang picks from {some(languages, 20)}")
    lang = lang or (languages[0] if len(languages) == 1 else "en")
    if lang not in languages:
        raise MmcapError(
            f"{where} has no {lang!r} captions. Its languages are: {some(languages, 20) or 'none'}."
        )
    return {image: captions[lang] for image, captions in images.items() if lang in captions}, lang


def _from_files(paths: Sequence[Path]) -> ByImage:
    """COCO captions, or text files in which line n is a reference for image n."""
    references: ByImage = {}
    if all(map(is_json, paths)):
        for image, caption in (entry for path in paths for entry in read_entries(path)):
            references.setdefault(image, []).append(caption)
        return references
    if any(map(is_json, paths)):
        raise MmcapError("--references mixes JSON and plain text. Pass one kind.")
    filled = (n for path in paths for n, line in enumerate(read_lines(path), 1) if line)
    if not (count := max(filled, default=0)):
        raise MmcapError(f"{some(paths)} holds no references.")
    columns = [read_aligned(path, count, "the longest reference file") for path in paths]
    return {
        n: [text for text in texts if text] for n, texts in enumerate(zip(*columns, strict=True), 1)
    }


def read_references(
    paths: Sequence[Path],
    lang: str | None,
    split: str | None,
    results: object,
    ids: Sequence[ImageId] | None,
    count: int,
) -> tuple[ByImage, str, str]:
    """The references, their language, and a phrase for where they are.

    The `ids` of the `results`, or else their `count`, pick the split if none is named.
    """
    if not any(path.is_dir() or is_table(path) for path in paths):
        return _from_files(paths), lang or "en", some(paths)
    if len(paths) > 1:
        raise MmcapError("a data set or a table must be the only --references. Leave out the rest.")
    splits = _splits_of(paths[0], lang)
    if split is None or _UNSPLIT in splits:
        split = _guess_split(splits, results, ids, count)
    elif (split := split_name(split)) not in splits:
        raise unknown(f"split of {paths[0]}", split, splits)
    where = f"the {split} split of {paths[0]}" if split else str(paths[0])
    return *_in_language(splits[split], lang, where), where
