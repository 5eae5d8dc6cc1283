"""Hugging Face image folders: a `metadata` table beside the images, often one for each split."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from mmcap.base.errors import MmcapError
from mmcap.ingest.readers import parquet, table_file
from mmcap.ingest.readers.finding import check_folder, files_below, relative_name
from mmcap.ingest.readers.rows import Row, corpus_of, with_folder_splits
from mmcap.ingest.records import Corpus, ReadOptions
from mmcap.ingest.shards import is_parquet


def is_metadata(file: Path) -> bool:
    return bool(re.fullmatch(r"metadata\.(jsonl|csv|parquet)", file.name.lower()))


def _rows(file: Path, root: Path, encoding: str | None) -> Iterator[Row]:
    """A file name is relative to its table. The id is the path within `root`, as in `extract`."""
    folder = PurePosixPath(relative_name(file, root)).parent
    for row in parquet.rows([file], file) if is_parquet(file) else table_file.rows(file, encoding):
        if row.file_name is not None:  # another column, such as image_id, was taken for the image
            row = row._replace(image=row.file_name, other_id=row.image, file_name=None)
        if folder.name:
            row = row._replace(image=str(folder / str(row.image).replace("\\", "/")))
        yield row


def read(path: Path, options: ReadOptions) -> Corpus:
    check_folder(path, "train/metadata.jsonl")
    files = list(filter(is_metadata, files_below(path)))
    if not files:
        raise MmcapError(f"{path} holds no metadata.jsonl, metadata.csv or metadata.parquet.")
    if len({file.parent for file in files}) < len(files):
        raise MmcapError(f"a folder in {path} has several metadata files. Keep one in each.")
    rows = [row for file in files for row in _rows(file, path, options.encoding)]
    return corpus_of(with_folder_splits(rows, path), options, ordered=len(files) == 1)
