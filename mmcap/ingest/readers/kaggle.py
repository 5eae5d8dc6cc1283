"""Kaggle's copy of Flickr30k, whose `results.csv` has one broken row."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmcap.base.console import note
from mmcap.ingest.readers import delimited
from mmcap.ingest.readers.columns import simplified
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
    edge, repaired = re.escape(layout.delimiter), list(lines)
    broken = re.compile(rf'([^{edge}]+){edge} *("?)(\d+) +([^{edge}\s].*?)[{edge}\s]*')
    for row in range(layout.first_row, len(lines)):
        if match := broken.fullmatch(lines[row]):
            image, quote, number, caption = match.groups()
            repaired[row] = layout.delimiter.join([image, number, quote + caption])
            note(f"{path}, line {row + 1}: took the caption from the cell of its number")
    return delimited.rows(path, repaired)
