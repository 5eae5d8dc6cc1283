"""Splitting lines into cells: as strict CSV if they are that, and otherwise line by line."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mmcap.base.console import note, warn
from mmcap.base.errors import some
from mmcap.ingest.records import IMAGE_EXTENSION

_MOST_LINES_IN_A_REPAIRED_ROW = 20

NumberedRow = tuple[int, list[str]]  # the number of its first line, and its cells


def _strict_reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(
        (line.rstrip(" ") + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )


def _looks_like_a_row(lines: Sequence[str], delimiter: str, name: str) -> bool:
    """Whether any line starts or ends with a cell that fits the pattern `name`."""
    edge = re.escape(delimiter)
    pattern = rf"^\s*(?:{name})\s*{edge}|{edge}\s*(?:{name})\s*$"
    return any(re.search(pattern, line[:200]) for line in lines)


def split_leniently(lines: Sequence[str], delimiter: str, start: int = 0) -> Iterator[NumberedRow]:
    """Each row from line `start` on. Quotation marks that are not valid CSV count as text."""
    while start < len(lines):
        cells, used = lines[start].split(delimiter), 1
        if '"' in lines[start]:
            reader = _strict_reader(lines[start : start + _MOST_LINES_IN_A_REPAIRED_ROW], delimiter)
            try:
                quoted = next(reader)
            except csv.Error:
                pass
            else:
                inside = lines[start + 1 : start + reader.line_num]
                if not _looks_like_a_row(inside, delimiter, r"\d+|[^\s,;|]+\.\w+"):
                    cells, used = quoted, reader.line_num
        yield start + 1, [cell.strip() for cell in cells]
        start += used


def split_rows(path: Path, lines: Sequence[str], delimiter: str, start: int) -> list[NumberedRow]:
    """Each row from line `start` on. Only a file that is not valid CSV is read leniently."""
    reader, rows, doubtful, first = _strict_reader(lines[start:], delimiter), [], [], start
    try:
        for cells in reader:
            inside = lines[first + 1 : start + reader.line_num]
            if _looks_like_a_row(inside, delimiter, rf"[^,;|\t\"]*{IMAGE_EXTENSION}"):
                raise csv.Error("a stray quotation mark runs on into the row of another image")
            if _looks_like_a_row(inside, delimiter, r"\d+|[^\s,;|]+\.\w+"):
                doubtful.append(first + 1)
            rows.append((first + 1, [cell.strip() for cell in cells]))
            first = start + reader.line_num
    except csv.Error:
        note(f"{path}, line {first + 1} is not valid CSV, so stray quotation marks count as text")
        return list(split_leniently(lines, delimiter, start))
    if doubtful:
        warn(
            f"{path}: the quoted text in line {some(doubtful)} runs over lines that look like "
            "rows. It was read as one cell. Check for a stray quotation mark."
        )
    return rows
