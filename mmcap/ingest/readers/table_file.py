"""The rows of one text file that holds a table, whether as JSON or as CSV."""

from collections.abc import Iterator
from pathlib import Path

from mmcap.base.files import read_text, split_lines, suffix_of
from mmcap.ingest.readers import delimited, json_table, kaggle
from mmcap.ingest.readers.rows import Row


def read_table_text(path: Path, encoding: str | None) -> str:
    """JSON may be one long line. Any other file is refused early if it has such a line."""
    return read_text(path, encoding, has_lines=suffix_of(path) not in json_table.SUFFIXES)


def rows_of_text(path: Path, text: str) -> Iterator[Row]:
    if suffix_of(path) in json_table.SUFFIXES or text.lstrip().startswith("{"):
        return json_table.rows(path, text)
    lines = split_lines(text, path)
    if kaggle.is_flickr30k(lines):
        return kaggle.flickr30k_rows(path, lines)
    return delimited.rows(path, lines)


def rows(path: Path, encoding: str | None) -> Iterator[Row]:
    return rows_of_text(path, read_table_text(path, encoding))
