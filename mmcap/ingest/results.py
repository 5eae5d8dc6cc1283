"""Reading and writing a system's captions: JSON, JSON Lines, CSV, TSV or one on each line."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from mmcap.base import limits
from mmcap.base.console import muted
from mmcap.base.errors import MmcapError
from mmcap.base.files import parse_json, read_text, split_lines, suffix_of
from mmcap.base.tables import as_csv
from mmcap.base.writing import Snapshot, write_json, write_text
from mmcap.data.names import ImageId
from mmcap.ingest.readers import delimited, json_table
from mmcap.ingest.readers.csv_cells import split_rows
from mmcap.ingest.readers.rows import Row
from mmcap.ingest.records import IMAGE_EXTENSION

_DELIMITED = (".csv", ".tsv")
_NAME_AND_CAPTION = re.compile(rf"[^\t]+{IMAGE_EXTENSION}\"?[\t,;|]")
_NUMBER_AND_CAPTION = re.compile(r'"?\d+"?[\t,;|]')
_TRANSLATED_JSON = re.compile(r'\{"line": 1, "(source|error)"')
# `as_csv` puts an apostrophe before a cell that a spreadsheet would take for a formula.
_ESCAPED = re.compile(r"'+(\s*[-+=@]|[\t\r])")


class Results(NamedTuple):
    ids: list[ImageId] | None  # None for plain text, whose lines follow the references' order
    captions: list[str]
    lang: str | None = None  # if the file gives one language for all its captions


def is_json(path: Path) -> bool:
    return suffix_of(path) in json_table.SUFFIXES


def check_results_path(path: Path, has_extras: bool = False) -> None:
    """Refuse a name whose format cannot hold the results. Call it before decoding.

    `has_extras` says that there are n-best lists or attention weights beside the captions.
    """
    suffix = path.suffix.lower()
    if suffix in (".gz", ".parquet", ".xlsx", ".xls", ".npy", ".npz", ".yaml", ".yml", ".xml"):
        raise MmcapError(
            f"cannot write captions as {suffix}. Use .json, .jsonl, .csv, .tsv or .txt."
        )
    if has_extras and suffix in (".txt", *_DELIMITED):
        raise MmcapError(
            f"a {suffix} file holds captions only. Use .json or .jsonl for --n-best and "
            "--attention."
        )


def _escape(value: Any) -> Any:
    """Add an apostrophe to text that looks escaped already, so that reading restores it."""
    return f"'{value}" if isinstance(value, str) and _ESCAPED.match(value) else value


def _unescape(value: Any) -> Any:
    return value[1:] if isinstance(value, str) and _ESCAPED.match(value) else value


def as_delimited(results: Sequence[dict[str, Any]], suffix: str) -> str:
    text = as_csv([{key: _escape(value) for key, value in row.items()} for row in results])
    if suffix == ".csv":
        return text
    with_tabs = StringIO()
    csv.writer(with_tabs, delimiter="\t", lineterminator="\n").writerows(csv.reader(StringIO(text)))
    return with_tabs.getvalue()


def write_results(
    path: Path, results: Sequence[dict[str, Any]], replacing: Snapshot | None = None
) -> None:
    """Write the format that the suffix names. Any other suffix gets COCO results JSON."""
    has_extras = any(isinstance(value, list | dict) for row in results for value in row.values())
    check_results_path(path, has_extras)
    suffix = path.suffix.lower()
    if suffix == ".txt":
        write_text(path, "".join(result["caption"] + "\n" for result in results), replacing)
    elif suffix in _DELIMITED:
        write_text(path, as_delimited(results, suffix), replacing)
    elif suffix in (".jsonl", ".ndjson"):
        lines = (json.dumps(result, ensure_ascii=False) + "\n" for result in results)
        write_text(path, "".join(lines), replacing)
    else:
        write_json(path, results, replacing)


def write_rows(path: Path, rows: Sequence[dict[str, Any]], replacing: Snapshot | None) -> None:
    """Write scores as CSV, TSV or JSON Lines if the suffix says so, and otherwise as JSON."""
    if path.suffix.lower() in _DELIMITED:
        rows = [{key: _as_cell(value) for key, value in row.items()} for row in rows]
    elif path.suffix.lower() not in (".jsonl", ".ndjson"):
        write_json(path, rows, replacing)
        return
    write_results(path, rows, replacing)


def _as_cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _from_rows(path: Path, rows: Iterable[Row]) -> Results:
    """One entry for each caption. `image_id` is COCO's key, so it wins over a file name."""
    ids, captions, languages = [], [], set()
    for row in rows:
        if not row.captions:
            raise MmcapError(f"{row.where}: {row.image} has no caption. An empty one would count.")
        languages.add(row.language)
        for caption in row.captions:
            limits.check_caption(caption, row.where)
            ids.append(row.image if row.other_id is None else row.other_id)
            captions.append(caption)
    if not captions:
        raise MmcapError(
            f'{path} has no captions. It needs a list of {{"image_id": ..., "caption": ...}}.'
        )
    return Results(ids, captions, (languages.pop() or None) if len(languages) == 1 else None)


def is_table(path: Path, lines: Sequence[str]) -> bool:
    """Whether the lines hold ids as well as captions."""
    filled = [line for line in lines if line.strip()]
    if not filled:
        return False
    if suffix_of(path) not in _DELIMITED:
        has_headings = delimited.has_captions(filled[:1]) and len(filled) > 1
        return all(map(_NAME_AND_CAPTION.match, filled[has_headings:]))
    layout = delimited.find_layout(lines)
    if layout and (layout.columns.captions or len(layout.headings) > 1):
        return True
    return all(map(_NUMBER_AND_CAPTION.match, filled))


def _translated_json(path: Path, text: str) -> Results:
    """The JSON Lines that `translate` writes, which follow the order of its input."""
    rows = [parse_json(line, path) for line in split_lines(text, path) if line.strip()]
    if not all(isinstance(row, dict) and type(row.get("translation")) is str for row in rows):
        raise MmcapError(f"some rows of {path} have no translation.")
    return Results(None, [row["translation"] for row in rows])


def _refuse_failed_rows(path: Path, lines: Sequence[str], kind: str) -> None:
    """A batch job's row with an error has an empty cell, which would otherwise be scored."""
    if (layout := delimited.find_layout(lines)) and "error" in layout.headings:
        for number, cells in split_rows(path, lines, layout.delimiter, layout.first_row):
            row = dict(zip(layout.headings, cells, strict=False))
            if row.get("error") and row.get("caption") == "":
                raise MmcapError(f"{path}, line {number} has no {kind}, but: {row['error']:.200}")


def _translated_table(path: Path, lines: Sequence[str]) -> Results | None:
    """The CSV that `translate` writes, however it was saved again. None for any other file."""
    if suffix_of(path) not in _DELIMITED:
        return None
    for number, line in enumerate(lines[: delimited.MOST_TITLE_LINES]):
        if {"line", "source", "translation"} <= set(re.findall(r"\w+", line.lower())):
            headings = re.sub(r"\bline\b", "id", line.lower()).replace("translation", "caption")
            renamed = [*lines[:number], headings, *lines[number + 1 :]]
            with muted():  # the other columns need no note
                _refuse_failed_rows(path, renamed, "translation")
                ids, captions, _ = _from_rows(path, delimited.rows(path, renamed))
            if ids != [str(n) for n in range(1, len(captions) + 1)]:
                raise MmcapError(f"the column `line` of {path} must count 1, 2, 3. Sort by it.")
            return Results(None, list(map(_unescape, captions)))
    return None


def read_results(path: Path, encoding: str | None = None) -> Results:
    """Read what `write_results` or `mmcap caption` wrote, or any table of captions."""
    text = read_text(path, encoding, has_lines=not is_json(path))
    if _TRANSLATED_JSON.match(text):
        return _translated_json(path, text)
    if is_json(path) or text.lstrip().startswith('{"'):
        return _from_rows(path, json_table.rows(path, text, as_results=True))
    lines = split_lines(text, path)
    if translations := _translated_table(path, lines):
        return translations
    if not is_table(path, lines):
        return Results(None, [line.strip() for line in lines])
    _refuse_failed_rows(path, lines, "caption")
    ids, captions, lang = _from_rows(path, delimited.rows(path, lines))
    return Results(list(map(_unescape, ids or ())), list(map(_unescape, captions)), lang)
