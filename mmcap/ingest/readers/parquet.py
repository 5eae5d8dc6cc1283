"""Parquet files, such as those of a data set on the Hugging Face hub."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mmcap.base.errors import MmcapError
from mmcap.ingest import shards
from mmcap.ingest.readers.columns import find_columns
from mmcap.ingest.readers.finding import relative_name, split_in
from mmcap.ingest.readers.rows import Row, corpus_of, note_unread, parse_row
from mmcap.ingest.records import Corpus, ReadOptions


def rows(files: Sequence[Path], root: Path) -> Iterator[Row]:
    """A row without a split of its own is in the split that its file's path names."""
    noted = None
    for file, ids in zip(files, shards.parquet_ids(files, root), strict=True):
        headings, _ = shards.parquet_columns(file)
        if find_columns(headings) is None:
            headings = [*headings, "image"]  # the photographs themselves identify the images
        if (columns := find_columns(headings)) is None:
            raise MmcapError(f"{file} has several columns that name the image. Keep one.")
        if headings != noted:
            note_unread(file, noted := headings, columns)
        wanted = [headings[place] for place in sorted(columns.used - {columns.image})]
        found = shards.parquet_rows(file, wanted) if wanted else ({} for _ in ids)
        split = split_in(relative_name(file, root)) or ""
        for number, (image, values) in enumerate(zip(ids, found, strict=True), 1):
            cells = [values.get(heading) for heading in headings]
            cells[columns.image] = image
            row = parse_row(f"{file}, row {number}", cells, columns)
            yield row._replace(split=row.split or split)


def read(path: Path, options: ReadOptions) -> Corpus:
    if not (files := shards.shards_in(path, shards.is_parquet)):
        raise MmcapError(f"found no .parquet file at {path}.")
    return corpus_of(rows(files, path), options, ordered=len(files) == 1)
