"""CSV, TSV and similar tables, as spreadsheets save them and as people type them."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import multimode
from typing import Any, NamedTuple

from mmcap.ingest.columns import (
    FILE_OR_URL,
    IDENTIFIER,
    Column,
    Table,
    is_heading,
    is_sentence,
    simplified,
)
from mmcap.ingest.records import IMAGE_EXTENSION, ReadOptions
from mmcap.ingest.table_rows import MISSING
from mmcap.io.console import note
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import suffix_of

SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ("\t", "|||", "|", ";", ",")
# A file name, which in Flickr's files has the caption's number after it, or a URL.
_IMAGE = re.compile(rf"[^\t,;|\"]*{IMAGE_EXTENSION}(?:[.\d]*#\d+)?|\w+://[^\s,;|]+")
_MOST_TITLE_LINES = 50
_SAMPLE = 200  # lines


class _Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]
    doubt: str  # about its quotation marks


class Layout(NamedTuple):
    delimiter: str
    first_row: int  # the index of the line after the titles and the headings
    width: int
    headings: list[str]  # empty if there are none
    evidence: str  # "headings", "file names", "ids" or "shape"


def _has_row(lines: Sequence[str], delimiter: str, name: str) -> bool:
    """Whether the line breaks in a quoted text border on cells that fit the pattern `name`."""
    edge = re.escape(delimiter)
    starts = (re.match(rf"\s*(?:{name})\s*{edge}", line[:1000]) for line in lines[1:])
    ends = (re.search(rf"{edge}\s*(?:{name})\s*$", line[-1000:]) for line in lines[:-1])
    return any(starts) or any(ends)


def _split(lines: Sequence[str], delimiter: str, start: int = 0) -> Iterator[_Row]:
    """Each row from line `start` on. Quotation marks that are not valid CSV count as text."""
    while start < len(lines):
        cells, used, doubt = lines[start].split(delimiter, 1 if delimiter == " " else -1), 1, ""
        if '"' in lines[start] and delimiter not in (" ", "|||"):
            rest = (lines[number].rstrip(" ") + "\n" for number in range(start, len(lines)))
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                quoted = next(reader)
            except csv.Error:
                quoted = None
            inside = lines[start : start + reader.line_num]
            if quoted is None or _has_row(inside, delimiter, _IMAGE.pattern):
                doubt = "is not valid CSV, so its quotation marks count as text"
            else:
                cells, used = quoted, reader.line_num
                if _has_row(inside, delimiter, r"\d+|[^\s,;|]+\.\w+"):
                    doubt = "has quoted text that runs over what looks like rows. Is a mark stray?"
        if any(cells := [cell.strip() for cell in cells]):
            yield _Row(start + 1, cells, doubt)
        start += used


def _width(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones that a spreadsheet adds at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def _is_key(cell: str) -> bool:
    """Whether a cell is a number, a file name or a URL, as no heading is."""
    return bool(FILE_OR_URL.fullmatch(cell) or re.fullmatch(r"-?\d\S*|\S+\.\w{2,4}", cell))


def _by_headings(lines: Sequence[str], options: ReadOptions) -> Layout | None:
    """The line near the top with the most headings that we know, or that the user named."""
    named = {simplified(x) for name in options.columns.values() for x in (name or "").split(",")}
    named = {name for name in named if name and not name.isdecimal()} - {"none"}
    best, layout = (0, 0), None
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = [cell for row in _split([line[:10_000]], delimiter) for cell in row.cells]
            if cells and _IMAGE.fullmatch(cells[0]):
                return layout
            known = sum(is_heading(cell) or simplified(cell) in named for cell in cells[:_SAMPLE])
            is_data = known < 2 and any(_is_key(x) or len(x.split()) > 4 for x in cells)
            if known and not is_data and (rank := (known, sum(map(bool, cells)))) > best:
                headings = cells[: _width(cells)]
                best, layout = (
                    rank,
                    Layout(delimiter, start + 1, len(headings), headings, "headings"),
                )
    return layout


def _is_heading_row(cells: Sequence[str], below: Sequence[list[str]]) -> bool:
    """Whether a row is of another kind than those below it, which have keys or sentences."""

    def has_column_of(test: Any) -> bool:
        counts = (sum(map(test, column)) for column in zip(*below, strict=False))
        return any(count > 0.8 * len(below) for count in counts)

    if any(map(_is_key, cells)):
        return False
    is_short = len(cells) > 1 and all(re.fullmatch(r"[A-Za-z_]+\d?|", cell) for cell in cells)
    return has_column_of(_is_key) or (is_short and has_column_of(is_sentence))


def _shaped(delimiter: str, rows: Sequence[_Row], evidence: str) -> Layout:
    """The layout of rows whose headings we do not know. Narrower rows above them are titles."""
    width = min(multimode(_width(row.cells) for row in rows[len(rows) // 2 :]))
    start, headings = 0, []
    for place, (number, cells, _) in enumerate(rows[:-1]):
        below = [row.cells for row in rows[place + 1 :] if len(row.cells) >= width]
        is_title = _width(cells) < width and not any(map(_IMAGE.fullmatch, cells))
        if not (is_title or _is_heading_row(cells, below)):
            break
        start, headings = number, [] if is_title else cells[:width]
    return Layout(delimiter, start, width, headings, evidence)


def _by_shape(lines: Sequence[str]) -> Layout:
    """The separator beside a file name or an id, or that nearly every line has as often."""
    readings = {
        delimiter: list(_split(lines[:_SAMPLE], delimiter)) for delimiter in (*_DELIMITERS, " ")
    }
    for delimiter, rows in readings.items():
        ends = (0,) if delimiter == " " else (0, -1)
        named = [any(_IMAGE.fullmatch(row.cells[end]) for end in ends) for row in rows]
        if any(named[:_MOST_TITLE_LINES]) and 2 * sum(named) > len(named) - named.index(True):
            return _shaped(delimiter, rows, "file names")
    for delimiter, rows in readings.items():
        body = rows[1:] if len(rows) > 2 and delimiter != " " else rows  # it may have headings
        numbered = sum(_width(x) > 1 and bool(IDENTIFIER.fullmatch(x[0])) for _, x, _ in body)
        if numbered > max(1, 0.8 * len(body)):
            return _shaped(delimiter, rows, "ids")
    for delimiter in _DELIMITERS:
        widths = [len(row.cells) for row in readings[delimiter]]
        is_rare_in_text = delimiter in ("\t", "|||")
        alike = [n for n in widths if n > 1 and (is_rare_in_text or n == multimode(widths)[0])]
        if len(alike) > 0.8 * len(widths):
            return _shaped(delimiter, readings[delimiter], "shape")
    return Layout("\t", 0, 1, [], "shape")


def find_layout(lines: Sequence[str], options: ReadOptions) -> Layout:
    headed = _by_headings(lines, options)
    if headed and headed.width > 1:
        return headed
    shaped = _by_shape(lines)
    is_title = shaped.width > 1 and shaped.evidence != "shape"
    return headed if headed and not is_title else shaped


def is_table(path: Path, lines: Sequence[str], options: ReadOptions) -> bool:
    """Whether the lines have columns, rather than a sentence each."""
    if any(options.columns.values()):
        return True
    layout = find_layout(lines, options)
    if layout.evidence == "headings":
        below = [line for line in lines[layout.first_row :][:_SAMPLE] if line.strip()]
        is_split = layout.width > 1 and 2 * sum(layout.delimiter in x for x in below) > len(below)
        has_two = sum(map(is_heading, layout.headings)) > 1
        if suffix_of(path) in SUFFIXES or (is_split and has_two):
            return True
        layout = _by_shape(lines)
    if layout.width < 2:  # a spreadsheet saves some of its sentences in quotation marks
        is_quoted = any(line.startswith('"') and line.endswith('"') for line in lines)
        return is_quoted and suffix_of(path) == ".csv" and not options.as_is
    if options.as_is and layout.evidence != "file names":
        return False
    is_plain = layout.evidence == "shape" and layout.delimiter in ("|", ";", ",")
    return suffix_of(path) in SUFFIXES or not is_plain


def _repair_flickr30k(where: str, cells: list[str]) -> list[str]:
    """One row of Kaggle's `results.csv` lacks the separator after the caption's number."""
    if len(cells) > 1 and not any(cells[2:3]) and re.match(r"\d+\s", cells[1]):
        note(f"{where}: took the caption from the cell of its number")
        return [cells[0], *cells[1].split(maxsplit=1), *cells[3:]]
    return cells


def read_delimited(path: Path, lines: Sequence[str], options: ReadOptions) -> Table:
    delimiter, first_row, width, headings, _ = find_layout(lines, options)
    is_flickr30k = list(map(simplified, headings[1:3])) == ["commentnumber", "comment"]
    places, overlong, rows = [], [], []
    doubts: dict[str, list[int]] = {}
    for number, cells, doubt in _split(lines, delimiter, first_row):
        if cells[: _width(cells)] == headings:
            continue
        if doubt:
            doubts.setdefault(doubt, []).append(number)
        places.append(where := f"{path}, line {number}")
        if is_flickr30k:
            cells = _repair_flickr30k(where, cells)
        if any(cells[width:]):
            if '"' in (line := lines[number - 1]):
                raise MmcapError(
                    f"{where} has more than {width} cells. Put quotation marks around any text "
                    f"that holds {delimiter!r}."
                )
            overlong.append(where)
            cells = [cell.strip() for cell in line.split(delimiter, width - 1)]
        rows.append([*cells, *[MISSING] * (width - len(cells))])
    for doubt, numbers in doubts.items():
        note(f"{path}, line {some(numbers, 3)} {doubt}")
    columns = [
        Column("".join(headings[place : place + 1]) or str(place + 1), [row[place] for row in rows])
        for place in range(width)
    ]
    format = f"a table with {delimiter!r} between its columns" if width > 1 else "a list"
    return Table(path, format, places, columns, overlong, may_be_cut=delimiter in ",;")
