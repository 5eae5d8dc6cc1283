"""Finding each captioned image among the names that a feature file uses."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from mmcap.base.console import note
from mmcap.ingest.records import IMAGE_EXTENSION, Record

_EXTENSION = re.compile(IMAGE_EXTENSION + "$")


def _bare(name: str) -> str:
    """Without the folder, the extension, letter case, or the zeros before a number."""
    stem = _EXTENSION.sub("", name.replace("\\", "/").rpartition("/")[2])
    return stem.lstrip("0") if stem.isdigit() else unicodedata.normalize("NFC", stem).casefold()


def _rows_under(keys: Sequence[str | None], rows_of: dict[str, list[int]]) -> list[list[int]]:
    """A key's rows are those of its exact name, or else of any name that can mean only it."""
    exact = {key for key in keys if key is not None}
    sharing = Counter(map(_bare, exact))
    near: dict[str, list[int]] = {}
    for name, rows in rows_of.items():
        if name not in exact and sharing[bare := _bare(name)] == 1:
            near.setdefault(bare, []).extend(rows)
    return [
        [] if key is None else rows_of.get(key) or sorted(near.get(_bare(key), [])) for key in keys
    ]


def rows_by_image(names: Sequence[str], records: Sequence[Record]) -> list[list[int]]:
    """Each record's rows. One kind of name holds for the whole file: the one that fits most."""
    rows_of: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows_of.setdefault(name, []).append(row)
    by_id = _rows_under([str(record.id) for record in records], rows_of)
    if all(by_id):
        return by_id
    by_file = _rows_under([record.file_name for record in records], rows_of)
    # An imgid is a small number, and so may pass for a COCO id. It counts only without those.
    numbers = [r.number if isinstance(r.id, str) else None for r in records]
    by_number = _rows_under([None if n is None else str(n) for n in numbers], rows_of)
    found = max(by_id, by_file, by_number, key=lambda rows: sum(map(bool, rows)))
    if found is by_number:
        note("the features are named by imgid, which must be that of this caption file")
    return found
