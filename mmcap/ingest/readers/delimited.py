"""CSV, TSV and similar tables, as spreadsheets save them and as people type them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.ingest.readers.columns import Columns, find_columns
from mmcap.ingest.readers.csv_cells import split_leniently, split_rows
from mmcap.ingest.readers.rows import Row, note_unread, parse_row
from mmcap.ingest.records import IMAGE_EXTENSION

_DELIMITERS = "\t|;,"
MOST_TITLE_LINES = 50
_FILE_NAME = re.compile(rf".*{IMAGE_EXTENSION}")


class Layout(NamedTuple):
    delimiter: str
    first_row: int
    headings: list[str]
    columns: Columns


def find_layout(lines: Sequence[str]) -> Layout | None:
    """The first row that names an image and a caption column, or else one with only images."""
    images_only = None
    for start, line in enumerate(lines[:MOST_TITLE_LINES]):
        readings = [(d, next(split_leniently([line], d))[1]) for d in _DELIMITERS]
        for delimiter, cells in sorted(readings, key=lambda reading: -len(reading[1])):
            columns = find_columns(cells)
            if columns and columns.captions:
                return Layout(delimiter, start + 1, cells, columns)
            if columns:
                images_only = images_only or Layout(delimiter, start + 1, cells, columns)
        # Without headings, the first separator on the line follows the file name.
        for delimiter, cells in sorted(readings, key=lambda reading: len(reading[1][0])):
            if not _FILE_NAME.fullmatch(cells[0]):
                continue
            if images_only or len(cells) > 2:
                return images_only
            if len(cells) == 1:
                return Layout(delimiter, start, ["image"], Columns(0, []))
            return Layout(delimiter, start, ["image", "caption"], Columns(0, [1]))
    return images_only


def has_captions(lines: Sequence[str]) -> bool:
    """Whether the lines are a table of images and captions."""
    layout = find_layout(lines)
    return bool(layout and layout.columns.captions)


def _fit_to_headings(where: str, line: str, cells: list[str], layout: Layout) -> list[str]:
    """Give a row one cell for each heading, where there is only one way to do so."""
    width = len(layout.headings)
    if any(cells[width:]):
        if layout.columns.captions != [width - 1] or '"' in line:
            raise MmcapError(
                f"{where} has {len(cells)} cells under {width} headings. "
                f"Put quotation marks around any text that holds {layout.delimiter!r}."
            )
        return [cell.strip() for cell in line.split(layout.delimiter, width - 1)]
    if len(cells) <= max([layout.columns.image, *layout.columns.captions[:1]]):
        raise MmcapError(
            f"{where}: expected {some(layout.headings, 10)}, separated by {layout.delimiter!r}, "
            f"but found {line[:60]!r}."
        )
    return cells + [""] * (width - len(cells))


def rows(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    if (layout := find_layout(lines)) is None:
        raise MmcapError(
            f"{path} has no row of headings with one column `image`. Start it with `image,caption`."
        )
    note_unread(path, layout.headings, layout.columns)
    count, overlong = 0, []
    for number, cells in split_rows(path, lines, layout.delimiter, layout.first_row):
        if not any(cells) or cells == layout.headings:
            continue
        where = f"{path}, line {number}"
        count += 1
        if any(cells[len(layout.headings) :]):
            overlong.append(number)
        fitted = _fit_to_headings(where, lines[number - 1], cells, layout)
        yield parse_row(where, fitted, layout.columns)
    if len(overlong) == count > 1:
        raise MmcapError(f"{path} has more columns than headings. Give each column a heading.")
    if overlong:
        warn(f"{path.name}: read {layout.delimiter!r} as caption text in line {some(overlong)}")
