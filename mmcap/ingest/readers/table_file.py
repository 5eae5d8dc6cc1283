"""The rows of one text file that holds a table, whether as JSON or as CSV."""

from collections.abc import Iterator
from pathlib import Path

from mmcap.base.files import read_text, split_lines, suffix_of
from mmcap.ingest.readers import delimited, json_table, kaggle
from mmcap.ingest.readers.rows import Row


def rows(path: Path, encoding: str | None) -> Iterator[Row]:
    is_json = suffix_of(path) in json_table.SUFFIXES
    text = read_text(path, encoding, has_lines=not is_json)
    if is_json or text.lstrip().startswith("{"):
        return json_table.rows(path, text)
    return rows_of_lines(path, split_lines(text, path))


def rows_of_lines(path: Path, lines: list[str]) -> Iterator[Row]:
    if kaggle.is_flickr30k(lines):
        return kaggle.flickr30k_rows(path, lines)
    return delimited.rows(path, lines)
