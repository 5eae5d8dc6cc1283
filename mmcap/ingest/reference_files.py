"""The references for `mmcap score`: a data set, anything that `prepare` reads, or plain lines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic_core import from_json

from mmcap.data import store
from mmcap.data.captions import ImageId, split_name
from mmcap.data.store import Store
from mmcap.ingest import delimited, english_layouts, multilingual_layouts, shards, tfds
from mmcap.ingest.corpus import READERS, read_corpus
from mmcap.ingest.matching import rows_by_image
from mmcap.ingest.paths import named
from mmcap.ingest.plain_lines import is_fairseq, sentences_in
from mmcap.ingest.records import ReadOptions, Record, merge_records
from mmcap.ingest.results import Results
from mmcap.ingest.table_files import is_json, published_format, read_table_text
from mmcap.ingest.table_rows import captions_in
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.io.files import check_aligned, listing, split_lines, suffix_of

_DATA_SET, _LINES = "data set", "lines"  # formats that only references have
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
                f"each line of {origin} begins with an image's id. Pass "
                "`--results-image-column 1 --results-column 2`."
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


def _format_of_folder(folder: Path) -> str:
    inner = [path for path in listing(folder) if path.is_dir()]
    if (folder / store.MANIFEST).exists() or (folder / store.MANIFEST).is_symlink():
        return _DATA_SET
    tasks = (".", "task1", "task2", "data/task1", "data/task2")
    if any((folder / task / "image_splits").is_dir() for task in tasks):
        return "multi30k"
    if named(folder, multilingual_layouts.IAPR_FOLDERS):
        return "iapr"
    if any(named(path, multilingual_layouts.GROUNDED_FILES) for path in (folder, *inner)):
        return "groundedtranslation"
    if any((version / "features.json").is_file() for version in tfds.versions_in(folder)):
        return "tfds"
    if english_layouts.coco_files_in(folder):
        return "coco"
    if named(folder, english_layouts.FLICKR_FILES):
        return "flickr"
    if any(
        file.name != "dataset_info.json" for file in named(folder, english_layouts.KARPATHY_FILES)
    ):
        return "karpathy"
    return "table"


def _format_of(path: Path, options: ReadOptions) -> str:
    """Tell the format from the names and the content. Its reader reports any fault."""
    if path.is_dir():
        return _format_of_folder(path)
    if suffix_of(path) in (".h5", ".hdf5"):
        return "groundedtranslation"
    if (
        shards.is_shard(path)
        or suffix_of(path) in (".jsonl", ".ndjson")
        or any(options.columns.values())
    ):
        return "table"
    if path.exists() and not path.is_file():
        return _LINES  # a pipe can be read only once
    if is_json(path, text := read_table_text(path, options.encoding)):
        try:
            return published_format(from_json(text)) or "table"
        except ValueError:
            return "table"  # which may be JSON Lines
    lines = split_lines(text, path)
    if any(english_layouts.NUMBERED_FILE.match(line.strip()) for line in lines[:100]):
        return "flickr"
    is_table = delimited.is_table(path, lines, options) and not is_fairseq(lines)
    return "table" if is_table else _LINES


def _sentences(path: Path, options: ReadOptions) -> list[str]:
    lines = split_lines(read_table_text(path, options.encoding), path)
    if path.is_fifo() and not options.as_is and delimited.is_table(path, lines, options):
        raise MmcapError(f"the pipe {path} holds a table. Save it as a file, or pass --as-is.")
    return sentences_in(lines, path, options)


def _captions_of(lines: Sequence[str], where: str) -> list[str]:
    return [text for line in lines for text in captions_in(line, where) if text]


def _read_lines(paths: Sequence[Path], options: ReadOptions) -> list[Record]:
    """Text files in which line n is a reference for image n."""
    files = [_sentences(path, options) for path in paths]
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
    if format != _DATA_SET:
        return read_corpus(format, path, options).records
    note(f"read {path} as a prepared data set")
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
    """Whether the results name images of several splits, each of them in only one."""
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
    if format is not None and format.lower() not in (*READERS, _LINES):
        raise unknown("format", format, (*READERS, _LINES))
    formats = [format.lower() if format else _format_of(p, options) for p in paths]
    if set(formats) == {_LINES}:
        records = _read_lines(paths, replace(options, as_is=options.as_is or format is not None))
        return ReferenceFiles(records, options.language, some(paths), numbered=True)
    if _LINES in formats:
        raise MmcapError("--references mixes plain text with files that have ids. Pass one kind.")
    options = replace(
        options, purpose="ordered references" if results.ids is None else "references"
    )
    sources = (_read_records(p, kind, options) for p, kind in zip(paths, formats, strict=True))
    splits: dict[str, list[Record]] = {}
    for record in merge_records(sources):
        splits.setdefault(record.split or _UNSPLIT, []).append(record)
    if _UNSPLIT in splits and len(splits) > 1:
        raise MmcapError(f"only some of {some(paths)} have splits. Pass one kind.")
    if split is None and set(formats) == {"table"} and _spans_splits(splits, results):
        splits = {_UNSPLIT: [record for records in splits.values() for record in records]}
    if split is None or _UNSPLIT in splits:
        split = _guess_split(splits, results, origin)
    elif (split := split_name(split)) not in splits:
        raise unknown(f"split of {some(paths)}", split, splits)
    where = f"the {split} split of {some(paths)}" if split else some(paths)
    lang = _choose_language(splits[split], options.lang, where)
    records = [record for record in splits[split] if lang in record.captions or record.excluded]
    return ReferenceFiles(records, lang, where)
