"""The user's own CSV, TSV or JSON Lines: image, caption, and optionally language and split."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import parse_json, read_raw_lines, read_text, suffix_of
from mmcap.data.names import ImageId, language_code, split_name
from mmcap.ingest.readers.columns import Columns, find_columns, simplified
from mmcap.ingest.readers.delimited import DELIMITERS, split_rows
from mmcap.ingest.readers.finding import one_file
from mmcap.ingest.records import IMAGE_EXTENSION, Corpus, ReadOptions, Record

_MOST_TITLE_LINES = 50
_FILE_NAME = re.compile(rf".*{IMAGE_EXTENSION}")
_json_columns = lru_cache(find_columns)


class _Row(NamedTuple):
    where: str
    image: ImageId
    captions: list[str]
    language: str
    split: str


class _Layout(NamedTuple):
    delimiter: str
    first_row: int
    headings: list[str]
    columns: Columns


def _row(where: str, cells: Sequence[Any], columns: Columns) -> _Row:
    image = cells[columns.image]
    labels = [(cells[n] or "") if n is not None else "" for n in (columns.language, columns.split)]
    given = [cells[n] for n in columns.captions if cells[n] is not None]
    captions = [text for cell in given for text in (cell if isinstance(cell, list) else [cell])]
    if type(image) not in (str, int) or image == "":
        raise MmcapError(f"{where}: the image is {image!r:.60}. Give its name or its number.")
    if wrong := [value for value in (*captions, *labels) if not isinstance(value, str)]:
        raise MmcapError(f"{where}: {wrong[0]!r:.60} is no text. Put it in quotation marks.")
    return _Row(where, image, captions, language_code(labels[0]), split_name(labels[1]))


def _note_unread(path: Path, headings: Sequence[str], found: Columns) -> None:
    used = {found.image, *found.captions, found.language, found.split}
    unread = [name for n, name in enumerate(headings) if name and n not in used]
    if unread and not found.captions:
        raise MmcapError(
            f"{path} has the columns {some(headings, 10)}. Head the one with the captions "
            "`caption`, or for images without captions, keep only `image` and `split`."
        )
    if unread:
        note(f"{path.name}: did not read the columns {some(unread, 10)}")


def _json_rows(path: Path, objects: Iterator[tuple[str, Any]]) -> Iterator[_Row]:
    for number, (where, content) in enumerate(objects):
        columns = _json_columns(tuple(content)) if isinstance(content, dict) else None
        if columns is None:
            raise MmcapError(f'{where}: expected {{"image": ..., "caption": ...}}.')
        if number == 0 or not columns.captions:
            _note_unread(path, list(content), columns)
        yield _row(where, list(content.values()), columns)


def _find_layout(lines: Sequence[str]) -> _Layout | None:
    """The first row that names an image and a caption column, or failing that, what is there."""
    plainer = None
    for start in range(min(len(lines), _MOST_TITLE_LINES)):
        splits = [(d, next(split_rows(lines[start : start + 1], d))[1]) for d in DELIMITERS]
        for delimiter, cells in sorted(splits, key=lambda split: -len(split[1])):
            columns = find_columns(cells)
            if columns and columns.captions:
                return _Layout(delimiter, start + 1, cells, columns)
            if columns:
                plainer = plainer or _Layout(delimiter, start + 1, cells, columns)
        # Without headings, the first separator on the line follows the file name.
        for delimiter, cells in sorted(splits, key=lambda split: len(split[1][0])):
            if _FILE_NAME.fullmatch(cells[0]):
                if len(cells) > 2:
                    return plainer
                headings = ["image", "caption"][: len(cells)]
                return plainer or _Layout(
                    delimiter, start, headings, Columns(0, [1][: len(cells) - 1])
                )
    return plainer


def _mend(where: str, line: str, cells: list[str], layout: _Layout) -> list[str]:
    """Fit a row to the headings, where there is only one way to read it."""
    width, last = len(layout.headings), max([layout.columns.image, *layout.columns.captions[:1]])
    if any(cells[width:]):
        if layout.columns.captions != [width - 1] or '"' in line:
            raise MmcapError(
                f"{where} has {len(cells)} cells under {width} headings. "
                f"Put quotation marks around any text that holds {layout.delimiter!r}."
            )
        return [cell.strip() for cell in line.split(layout.delimiter, width - 1)]
    # One row of Kaggle's Flickr30k file lacks the separator after the caption's number.
    numbered = list(map(simplified, layout.headings[1:3])) == ["commentnumber", "comment"]
    if numbered and cells[1:] and not any(cells[2:3]) and re.match(r"\d+\s", cells[1]):
        note(f"{where}: took the caption from the cell of its number")
        cells = [cells[0], *cells[1].split(maxsplit=1), *cells[3:]]
    if len(cells) <= last:
        raise MmcapError(
            f"{where}: expected {some(layout.headings, 10)}, separated by {layout.delimiter!r}, "
            f"but found {line[:60]!r}."
        )
    return cells + [""] * (width - len(cells))


def _delimited_rows(path: Path, lines: Sequence[str]) -> Iterator[_Row]:
    if (layout := _find_layout(lines)) is None:
        raise MmcapError(
            f"{path} has no row of headings with one column `image`. Start it with `image,caption`."
        )
    _note_unread(path, layout.headings, layout.columns)
    rows, overlong = 0, []
    for number, cells in split_rows(lines, layout.delimiter, layout.first_row):
        if any(cells) and cells != layout.headings:
            where, rows = f"{path}, line {number}", rows + 1
            if any(cells[len(layout.headings) :]):
                overlong.append(number)
            yield _row(where, _mend(where, lines[number - 1], cells, layout), layout.columns)
    if len(overlong) == rows > 1:
        raise MmcapError(f"{path} has more columns than headings. Give each column a heading.")
    if overlong:
        warn(f"{path.name}: read {layout.delimiter!r} as caption text in line {some(overlong)}")


def _rows(path: Path) -> Iterator[_Row]:
    is_json = suffix_of(path) in (".json", ".jsonl", ".ndjson")
    if is_json and (text := read_text(path)).lstrip().startswith("["):
        entries = enumerate(parse_json(text, path), 1)
        return _json_rows(path, ((f"{path}, entry {n}", entry) for n, entry in entries))
    lines = read_raw_lines(path)
    if not (is_json or next(filter(str.strip, lines), "").lstrip().startswith("{")):
        return _delimited_rows(path, lines)
    places = ((f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip())
    return _json_rows(path, ((where, parse_json(line, where)) for where, line in places))


def is_table(path: Path) -> bool:
    """Whether a file is a table by its extension, or as a `.txt`, by its first line."""
    if suffix_of(path) != ".txt":
        return suffix_of(path) in (".csv", ".tsv", ".jsonl", ".ndjson")
    layout = _find_layout(read_raw_lines(path)[:1])
    return bool(layout and layout.columns.captions)


def read(path: Path, options: ReadOptions) -> Corpus:
    file = one_file(path, r".*\.(csv|tsv|jsonl)(\.gz)?", "captions.csv")
    rows = list(_rows(file))
    splits = {str(row.image): row.split for row in rows if row.split}
    has_languages = any(row.language for row in rows)
    records: dict[tuple[str, str | None], Record] = {}
    for row in rows:
        split = row.split or splits.get(str(row.image))
        if splits and not split:
            raise MmcapError(f"{row.where}: {row.image} has no split, and other images have one.")
        if has_languages and any(row.captions) and not (row.language or options.lang):
            raise MmcapError(f"{row.where}: the language is empty. Fill it in, or pass --lang.")
        record = records.setdefault((str(row.image), split), Record(row.image, split, {}))
        record.captions.setdefault(row.language or options.language, []).extend(row.captions)
    return Corpus(list(records.values()), disorder=None)
