"""The user's own captions: a table in one file, or a folder in one of the usual layouts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mmcap.base.errors import MmcapError, some
from mmcap.base.files import suffix_of
from mmcap.ingest.readers import imagefolder, parquet, sidecars, table_file, webdataset
from mmcap.ingest.readers.finding import files_below, split_in
from mmcap.ingest.readers.rows import Row, corpus_of
from mmcap.ingest.records import Corpus, ReadOptions
from mmcap.ingest.shards import is_parquet, is_tar

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


def _rows_by_split(files: Sequence[Path], encoding: str | None) -> Iterator[Row]:
    for file in files:
        for row in table_file.rows(file, encoding):
            yield row._replace(split=row.split or split_in(file.name) or "")


def _read_folder(folder: Path, options: ReadOptions) -> Corpus:
    at_top = [path for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."]
    tables = [file for file in at_top if suffix_of(file) in SUFFIXES]
    if len(tables) == 1 and not imagefolder.is_metadata(tables[0]):
        return read(tables[0], options)
    files = list(files_below(folder))
    if any(map(imagefolder.is_metadata, files)):
        return imagefolder.read(folder, options)
    if not tables:
        # img2dataset writes Parquet files without photographs beside its tars or text files.
        if sidecars.pair_up(files):
            return sidecars.read(folder, options)
        if any(map(is_tar, files)):
            return webdataset.read(folder, options)
        if any(map(is_parquet, files)):
            return parquet.read(folder, options)
        tables = [file for file in at_top if suffix_of(file) == ".json"]
    if len(tables) == 1:
        return read(tables[0], options)
    splits = {split_in(file.name) for file in tables}
    if tables and None not in splits and len(splits) == len(tables):
        return corpus_of(_rows_by_split(tables, options.encoding), options, ordered=False)
    raise MmcapError(
        f"{folder} should hold one caption file such as captions.csv, or one for each split, and "
        f"holds {some(file.name for file in tables) or 'none'}. Name the file itself."
    )


def read(path: Path, options: ReadOptions) -> Corpus:
    if path.is_dir():
        return _read_folder(path, options)
    if is_tar(path):
        return webdataset.read(path, options)
    if is_parquet(path):
        return parquet.read(path, options)
    return corpus_of(table_file.rows(path, options.encoding), options)
