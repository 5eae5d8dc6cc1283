"""Opening whatever `--features` or `--objects` names, and finding each image's rows in it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import listing, read_names
from mmcap.data.objects import Item
from mmcap.ingest.features import arrays, folders, tsv
from mmcap.ingest.features.names import rows_by_image
from mmcap.ingest.features.source import FeatureFile, OpenContext, with_names
from mmcap.ingest.records import Corpus, Record

_OPENERS = {
    ".npy": arrays.npy,
    ".npz": arrays.npz,
    ".h5": arrays.hdf5,
    ".hdf5": arrays.hdf5,
    ".mat": arrays.mat,
}
_TSV = re.compile(r"\.tsv(\.\d+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Located:
    source: FeatureFile
    rows: list[list[int]]  # for each record
    by_position: bool
    rows_are_objects: bool = False

    def item(self, record: int) -> Item | None:
        """What the source has for a record. Only a table of objects may have nothing."""
        rows, read_many = self.rows[record], self.source.read_many
        if self.rows_are_objects and read_many:
            return read_many(rows) if rows else None
        return self.source.read(rows[0])


def _open_file(path: Path, ids: Path | None, context: OpenContext) -> FeatureFile:
    if _TSV.search(path.name):
        return tsv.open_shards(path, [path], context)
    if (opener := _OPENERS.get(path.suffix.lower())) is None:
        raise MmcapError(
            f"{path} is not a {', '.join(_OPENERS)} or .tsv file. Convert it to one: files such "
            "as .pth and .pkl are pickles, which can run code when they are read."
        )
    if ids is None and path.with_name("images.txt").is_file():
        ids = path.with_name("images.txt")
    names = read_names(ids, context.encoding) if ids else None
    source = opener(path, context if names is None else replace(context, expected_rows=len(names)))
    return with_names(source, names, ids) if source.names is None and names is not None else source


def _open(
    path: Path, ids: Path | None, corpus: Corpus, objects: bool, context: OpenContext
) -> tuple[FeatureFile, str | None]:
    """The source, and why its rows cannot be taken in the records' order if they cannot."""
    if not path.is_dir():
        return _open_file(path, ids, context), corpus.disorder
    for name in ("objects.npz", "features.npy") if objects else ("features.npy",):
        if (path / name).is_file():
            return _open_file(path / name, ids, context), corpus.disorder
    content = listing(path)
    files = [file for file in content if file.suffix.lower() in (".npy", ".npz")]
    splits = {record.split for record in corpus.records}
    if any(folders.split_of(file) in splits for file in files):
        return folders.by_split(files, corpus.records, objects), None
    if files:
        return folders.by_image(path, files, context), None
    if shards := [file for file in content if _TSV.search(file.name)]:
        return tsv.open_shards(path, shards, context), None
    raise MmcapError(f"{path} holds no .npy, .npz or .tsv files. Name the feature file itself.")


def _by_position(source: FeatureFile, count: int, disorder: str | None) -> Located:
    if disorder or source.count != count:
        reason = disorder or f"it has {source.count:,} for {count:,} images"
        raise MmcapError(
            f"nothing names the rows of {source.path}, and {reason}. "
            "Pass --feature-ids with the image of each row."
        )
    warn(
        f"{source.path} has no ids, so its rows are joined to the images by position. Nothing can "
        "check that; after training, `mmcap evaluate --shuffle image` should lose much CIDEr."
    )
    return Located(source, [[row] for row in range(count)], by_position=True)


def _check_one_each(source: FeatureFile, rows: list[list[int]], records: Sequence[Record]) -> None:
    repeated = [name for name, count in Counter(source.names).items() if count > 1]
    pairs = list(zip(records, rows, strict=True))
    if repeated := repeated or [str(record.id) for record, own in pairs if len(own) > 1]:
        raise MmcapError(f"{source.path} repeats {some(repeated)}. Each image needs one entry.")
    if missing := [record.id for record, own in pairs if not own]:
        raise MmcapError(
            f"{source.path} has no features for {len(missing):,} of {len(records):,} images: "
            f"{some(missing)}. Its names look like {some((source.names or [])[:1])!r}. Names in "
            "different folders never match. Correct the names, as with --feature-ids, or "
            "extract those images, or take them out of the splits."
        )


def locate(
    path: Path, ids: Path | None, corpus: Corpus, context: OpenContext, *, objects: bool
) -> Located:
    if not path.exists():
        raise MmcapError(f"{path} does not exist. Name the file or folder with the features.")
    source, disorder = _open(path, ids, corpus, objects, context)
    if source.names is None:
        return _by_position(source, len(corpus.records), disorder)
    rows = rows_by_image(source.names, corpus.records)
    if not (objects and source.read_many):
        _check_one_each(source, rows, corpus.records)
        return Located(source, rows, by_position=False)
    if not any(rows):
        raise MmcapError(
            f"no image_id in {path} ({some(dict.fromkeys(source.names), 2)}) is a captioned image "
            f"({some((r.id for r in corpus.records), 2)}). Pass the objects of this data set."
        )
    return Located(source, rows, by_position=False, rows_are_objects=True)
