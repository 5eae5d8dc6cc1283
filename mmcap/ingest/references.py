"""The references for `mmcap score`: a data set, anything that `prepare` reads, or plain lines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some, unknown
from mmcap.base.files import check_aligned, read_lines
from mmcap.data.names import ImageId, split_name
from mmcap.data.store import Store
from mmcap.ingest.corpus import read_corpus
from mmcap.ingest.detect import DATA_SET, LINES, detect_format
from mmcap.ingest.features.names import rows_by_image
from mmcap.ingest.readers import READERS
from mmcap.ingest.readers.cells import captions_in
from mmcap.ingest.records import ReadOptions, Record, merge_records
from mmcap.ingest.results import Results, is_json

_UNSPLIT = ""
_FIRST_CELL = re.compile(r'"?([^\t,;|"]+)"?[\t,;|]')


@dataclass(frozen=True)
class ReferenceFiles:
    """The references of one split in one language."""

    records: list[Record]  # the images with references, and those whose data set excludes them
    lang: str
    where: str  # a phrase for messages, such as "the test split of data"
    numbered: bool = False  # the ids are only line numbers

    @property
    def by_image(self) -> dict[ImageId, list[str]]:
        return {r.id: r.captions[self.lang] for r in self.records if self.lang in r.captions}

    def match(self, results: Results, origin: object) -> tuple[list[ImageId], list[str]]:
        """The results' ids as the references spell them, and their captions.

        Unknown ids stay as they are. Images that the data set excludes are left out.
        """
        known = [record.id for record in self.records]
        captions = results.captions
        if results.ids is not None:
            ids = self._respelled(results.ids)
        elif isinstance(origin, Path):
            self._refuse_ids_in(captions, origin)
            ids, captions = known, check_aligned(captions, origin, len(known), self.where)
        elif len(captions) == len(known):
            ids = known
        else:
            raise MmcapError(
                f"there are {len(captions):,} captions for the {len(known):,} images in "
                f"{self.where}. Pass one caption for each image, in the same order."
            )
        excluded = {str(r.id) for r in self.records if self.lang not in r.captions}
        kept = [row for row, image in enumerate(ids) if str(image) not in excluded]
        if len(kept) < len(ids):
            note(f"left out {len(ids) - len(kept):,} images whose references are all excluded")
        return [ids[row] for row in kept], [captions[row] for row in kept]

    def _refuse_ids_in(self, lines: Sequence[str], origin: Path) -> None:
        """Plain text is paired by its order, and ids in it would be scored as words."""
        known = {str(name) for record in self.records for name in (record.id, record.other_id)}
        starts = [_FIRST_CELL.match(line) for line in lines if line]
        if len(starts) > 1 and all(start and start[1] in known for start in starts):
            raise MmcapError(
                f"each line of {origin} begins with an image's id. Save it as .csv, with the "
                "headings `image_id` and `caption` in its first line."
            )

    def _respelled(self, ids: Sequence[ImageId]) -> list[ImageId]:
        names, respelled = list(map(str, ids)), list(ids)
        if self.numbered or set(names) <= {str(record.id) for record in self.records}:
            return respelled
        by_other_id = {str(r.other_id): r.id for r in self.records if r.other_id is not None}
        if len(by_other_id) == len(self.records) and set(names) <= by_other_id.keys():
            return [by_other_id[name] for name in names]
        for record, rows in zip(self.records, rows_by_image(names, self.records), strict=True):
            for row in rows:
                respelled[row] = record.id
        for name, image in zip(names, respelled, strict=True):
            if name != str(image):
                note(f"matched the captions to the references by name, as {name} to {image}")
                break
        return respelled


def _captions_of(lines: Sequence[str], where: str) -> list[str]:
    return [text for line in lines for text in captions_in(line, where) if text]


def _read_lines(paths: Sequence[Path], options: ReadOptions) -> list[Record]:
    """Text files in which line n is a reference for image n."""
    files = [read_lines(path, options.encoding) for path in paths]
    count = max((n for lines in files for n, line in enumerate(lines, 1) if line), default=0)
    if not count:
        raise MmcapError(f"{some(paths)} holds no references.")
    columns = [
        check_aligned(lines, path, count, "the longest reference file")
        for path, lines in zip(paths, files, strict=True)
    ]
    names = some(paths)
    return [
        Record(number, None, {options.language: _captions_of(texts, f"{names}, line {number}")})
        for number, texts in enumerate(zip(*columns, strict=True), 1)
    ]


def _read_records(path: Path, format: str, options: ReadOptions) -> list[Record]:
    if format != DATA_SET:
        return read_corpus(format, path, options).records
    return [
        Record(image, split.name, texts)
        for split in Store(path).all_splits()
        for image, texts in zip(split.ids, split.texts, strict=True)
    ]


def _guess_split(splits: dict[str, list[Record]], results: Results, origin: object) -> str:
    """The split that holds most of the ids or, for plain text, the only one of that length."""
    if len(splits) == 1:
        return next(iter(splits))
    if results.ids is None:
        fitting = [name for name, images in splits.items() if len(images) == len(results.captions)]
    else:
        names = list(map(str, results.ids))
        given = set(names)
        counts = {name: sum(str(r.id) in given for r in own) for name, own in splits.items()}
        if not any(counts.values()):
            counts = {
                name: sum(map(bool, rows_by_image(names, own, quiet=True)))
                for name, own in splits.items()
            }
        if not (most := max(counts.values())):
            return next(iter(splits))  # pairing then reports the unknown ids
        fitting = [name for name, count in counts.items() if count == most]
    if len(fitting) != 1:
        listed = some((f"{name} ({len(images):,})" for name, images in splits.items()), 10)
        raise MmcapError(
            f"which split do the {len(results.captions):,} captions of {origin} describe? "
            f"Pass --split: {listed}."
        )
    return fitting[0]


def _spans_splits(splits: dict[str, list[Record]], results: Results) -> bool:
    """Whether the results name images of several splits of a list of COCO-style captions."""
    given = set(map(str, results.ids or ()))
    hit = [given & {str(r.id) for r in records} for records in splits.values()]
    return sum(map(bool, hit)) > 1 and sum(map(len, hit)) == len(given)


def _choose_language(records: Sequence[Record], lang: str | None, where: str) -> str:
    languages = sorted({code for record in records for code in record.captions})
    if lang is None and len(languages) > 1:
        warn(f"scoring in English; --lang picks from {some(languages, 20)}")
    lang = lang or (languages[0] if len(languages) == 1 else "en")
    if lang not in languages:
        raise MmcapError(
            f"{where} has no {lang!r} captions. Its languages are: {some(languages, 20) or 'none'}."
        )
    return lang


def read_references(
    paths: Sequence[Path],
    results: Results,
    origin: object,
    options: ReadOptions,
    *,
    format: str | None = None,
    split: str | None = None,
) -> ReferenceFiles:
    """Read the references for `results`, which pick the split if none is named."""
    if format is not None and format.lower() not in (*READERS, LINES):
        raise unknown("format", format, (*READERS, LINES))
    formats = [format.lower() if format else detect_format(p, options.encoding) for p in paths]
    if set(formats) == {LINES}:
        return ReferenceFiles(_read_lines(paths, options), options.language, some(paths), True)
    if LINES in formats:
        raise MmcapError("--references mixes plain text with files that have ids. Pass one kind.")
    options = replace(options, as_references=True)
    sources = (_read_records(p, kind, options) for p, kind in zip(paths, formats, strict=True))
    splits: dict[str, list[Record]] = {}
    for record in merge_records(sources):
        splits.setdefault(record.split or _UNSPLIT, []).append(record)
    if _UNSPLIT in splits and len(splits) > 1:
        raise MmcapError(f"only some of {some(paths)} have splits. Pass one kind.")
    if (
        split is None
        and set(formats) == {"table"}
        and all(map(is_json, paths))
        and _spans_splits(splits, results)
    ):
        splits = {_UNSPLIT: [record for records in splits.values() for record in records]}
    if split is None or _UNSPLIT in splits:
        split = _guess_split(splits, results, origin)
    elif (split := split_name(split)) not in splits:
        raise unknown(f"split of {some(paths)}", split, splits)
    where = f"the {split} split of {some(paths)}" if split else some(paths)
    lang = _choose_language(splits[split], options.lang, where)
    records = [record for record in splits[split] if lang in record.captions or record.excluded]
    return ReferenceFiles(records, lang, where)
