"""Kaggle's copy of Flickr30k, whose `results.csv` has one broken row."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmcap.base.console import note
from mmcap.ingest.readers import delimited
from mmcap.ingest.readers.columns import simplified
from mmcap.ingest.readers.csv_cells import split_leniently
from mmcap.ingest.readers.rows import Row


def is_flickr30k(lines: Sequence[str]) -> bool:
    layout = delimited.find_layout(lines)
    if layout is None:
        return False
    return list(map(simplified, layout.headings[1:3])) == ["commentnumber", "comment"]


def flickr30k_rows(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    """Restore the separator that one row lacks after the caption's number, and read the table."""
    layout = delimited.find_layout(lines)
    assert layout is not None
    repaired = list(lines)
    for row in range(layout.first_row, len(lines)):
        _, cells = next(split_leniently([lines[row]], layout.delimiter))
        if len(cells) > 1 and not any(cells[2:3]) and re.match(r"\d+\s", cells[1]):
            cells = [cells[0], *cells[1].split(maxsplit=1), *cells[3:]]
            repaired[row] = layout.delimiter.join('"' + x.replace('"', '""') + '"' for x in cells)
            note(f"{path}, line {row + 1}: took the caption from the cell of its number")
    return delimited.rows(path, repaired)
