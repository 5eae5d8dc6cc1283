"""Rows of CSV and its kin, as spreadsheets save them and as people type them."""

import csv
import re
from collections.abc import Iterator, Sequence

DELIMITERS = "\t|;,"
_MOST_LINES_A_ROW = 20


def _swallows_a_row(lines: Sequence[str], delimiter: str) -> bool:
    """Whether a stray quotation mark ran on into a line with an id or file name in a cell."""
    edge = re.escape(delimiter)
    name = r"\s*(?:\d+|[^\s,;|]+\.\w+)\s*"
    own_row = re.compile(rf"^{name}{edge}|{edge}{name}$")
    return any(own_row.search(line[:200]) for line in lines)


def split_rows(
    lines: Sequence[str], delimiter: str, start: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells. Quotation marks that CSV cannot explain are just text."""
    while start < len(lines):
        cells, used = lines[start].split(delimiter), 1
        if '"' in lines[start]:
            stop = min(start + _MOST_LINES_A_ROW, len(lines))
            reader = csv.reader(
                (lines[row].rstrip(" ") + "\n" for row in range(start, stop)),
                delimiter=delimiter,
                skipinitialspace=True,
                strict=True,
            )
            try:
                quoted = next(reader)
            except csv.Error:
                pass
            else:
                if not _swallows_a_row(lines[start + 1 : start + reader.line_num], delimiter):
                    cells, used = quoted, reader.line_num
        yield start + 1, [cell.strip() for cell in cells]
        start += used
