"""Reading and writing a system's captions: JSON, JSON Lines, CSV, TSV or one on each line."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from mmcap.data.captions import ImageId, language_code
from mmcap.ingest import delimited, shards
from mmcap.ingest.columns import Table, choose_columns, headed
from mmcap.ingest.plain_lines import is_fairseq, note_example, refuse_markers, sentences_in
from mmcap.ingest.records import ColumnName, ReadOptions
from mmcap.ingest.table_files import is_json, read_table, read_table_text, table_in
from mmcap.ingest.table_rows import captions_in, check_cells, describe, image_id
from mmcap.io import limits
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError
from mmcap.io.files import split_lines
from mmcap.io.writing import Snapshot, as_csv, write_json, write_text

_OTHER_FORMATS = r"\.(gz|zip|parquet|xlsx?|np[yz]|ya?ml|xml|html|docx|pdf|xlf|xliff|tmx|sgm)"
# `as_csv` puts an apostrophe before a cell that a spreadsheet would take for a formula.
_ESCAPED = re.compile(r"'+(\s*[-+=@]|[\t\r])")


class Results(NamedTuple):
    ids: list[ImageId] | None  # None for plain text, whose lines follow the references' order
    captions: list[str]
    lang: str | None = None  # if the file gives one language for all its captions


def check_results_path(path: Path, has_extras: bool = False) -> None:
    """Refuse a name whose format cannot hold the results. Call it before decoding.

    `has_extras` says that there are n-best lists or attention weights beside the captions.
    """
    suffix = path.suffix.lower()
    if re.fullmatch(_OTHER_FORMATS, suffix):
        raise MmcapError(
            f"cannot write captions as {suffix}. Use .json, .jsonl, .csv, .tsv or .txt."
        )
    if has_extras and suffix in (".txt", *delimited.SUFFIXES):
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
    elif suffix in delimited.SUFFIXES:
        write_text(path, as_delimited(results, suffix), replacing)
    elif suffix in (".jsonl", ".ndjson"):
        lines = (json.dumps(result, ensure_ascii=False) + "\n" for result in results)
        write_text(path, "".join(lines), replacing)
    else:
        write_json(path, results, replacing)


def write_rows(path: Path, rows: Sequence[dict[str, Any]], replacing: Snapshot | None) -> None:
    """Write scores as CSV, TSV or JSON Lines if the suffix says so, and otherwise as JSON."""
    if path.suffix.lower() in delimited.SUFFIXES:
        rows = [{key: _as_cell(value) for key, value in row.items()} for row in rows]
    elif path.suffix.lower() not in (".jsonl", ".ndjson"):
        write_json(path, rows, replacing)
        return
    write_results(path, rows, replacing)


def _as_cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def is_table(path: Path, lines: Sequence[str]) -> bool:
    """Whether the lines have columns, rather than a sentence each."""
    return delimited.is_table(path, lines, ReadOptions())


def _refuse_failed_rows(table: Table) -> None:
    """A batch job's row with an error has no caption, which would otherwise count as empty."""
    captions = headed(table.columns, "caption")
    for column in table.columns:
        if column.name.lower() == "error" and (captions or all(column.cells)):
            for row, cause in enumerate(column.cells):
                if isinstance(cause, str) and cause and not any(x.cells[row] for x in captions):
                    raise MmcapError(f"{table.places[row]} has no caption, but: {cause:.200}")


def _from_table(table: Table, options: ReadOptions, is_csv: bool) -> Results:
    """One entry for each caption. `image_id` is COCO's key, so it wins over a file name."""
    _refuse_failed_rows(table)
    check_cells(table, reading := choose_columns(table, options))
    other_id = reading.other_id if options.image_column is None else None
    if other_id and not any(cell in (None, "") for cell in other_id.cells):
        reading = replace(reading, image=other_id, other_id=None)
    if not (table.places and reading.captions):
        raise MmcapError(
            f'{table.path} has no captions. It needs a list of {{"image_id": ..., "caption": ...}}.'
        )
    ids, captions = [], []
    for row, where in enumerate(table.places):
        cell = reading.captions[0].cells[row]
        image = image_id(reading.image.cells[row], where) if reading.image else row + 1
        # JSON has real lists, so its text is never one.
        if not (own := [cell] if type(cell) is str and not is_csv else captions_in(cell, where)):
            raise MmcapError(f"{where}: {image} has no caption. An empty one would count.")
        for caption in own:
            limits.check_caption(caption, where)
            ids.append(_unescape(image) if is_csv else image)
            captions.append(_unescape(caption) if is_csv else caption)
    if not any(caption.strip() for caption in captions):
        warn(f"every caption of {table.path} is empty. --results-column chooses another column.")
    if not options.as_is:
        refuse_markers(captions, table.path)
    note(f"{table.path.name}: {describe(table, reading)}")
    note_example(table.path, "a table", ids[0], captions[0])
    languages = {str(x or "") for x in reading.language.cells} if reading.language else set()
    lang = language_code(languages.pop()) if len(languages) == 1 else ""
    if reading.image and reading.image.name.lower() == "line":  # as `translate` writes
        if list(map(str, ids)) != [str(number) for number in range(1, len(ids) + 1)]:
            raise MmcapError(f"the column `line` of {table.path} must count 1, 2, 3. Sort by it.")
        return Results(None, captions, lang or None)
    return Results(ids if reading.image else None, captions, lang or None)


def read_results(
    path: Path,
    encoding: str | None = None,
    *,
    column: ColumnName = None,
    image_column: ColumnName = None,
    as_is: bool = False,
) -> Results:
    """Read what `generate`, `caption` or `translate` wrote, or any other system's captions."""
    options = ReadOptions(
        encoding=encoding,
        image_column=image_column,
        caption_column=column,
        as_is=as_is,
        purpose="results",
    )
    if shards.is_parquet(path):
        return _from_table(read_table(path, options), options, is_csv=False)
    if is_json(path, text := read_table_text(path, encoding)):
        return _from_table(table_in(path, text, options), options, is_csv=False)
    if not text:
        raise MmcapError(f"{path} is empty, so it has no captions.")
    lines = split_lines(text, path)
    if not is_fairseq(lines) and delimited.is_table(path, lines, options):
        return _from_table(table_in(path, text, options), options, is_csv=True)
    return Results(None, sentences_in(lines, path, options))
