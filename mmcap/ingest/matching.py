"""Matching captioned images to the names that a feature file or a results file gives them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mmcap.ingest.records import IMAGE_EXTENSION, Record
from mmcap.io.console import note, warn
from mmcap.io.errors import some

_EXTENSION = re.compile(IMAGE_EXTENSION + "$")
_COCO_NAME = re.compile(r"coco_(?:(?:train|val|test)\d{4}_)?(\d+)")


class _Name(NamedTuple):
    """A name without what may differ between two spellings of it."""

    folders: tuple[str, ...]
    stem: str
    extension: str


class _Match(NamedTuple):
    rows: list[list[int]]  # for each record
    ambiguous: list[str]  # the keys that fit several names, or share a name with another key

    @property
    def found(self) -> int:
        return sum(map(bool, self.rows))


def _parse(name: str) -> _Name:
    *folders, file = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    stem = _EXTENSION.sub("", file)
    extension = file[len(stem) :]
    if coco := _COCO_NAME.fullmatch(stem):
        stem, folders = coco[1], []  # COCO's ids are unique across its folders
    if stem.isdigit():
        stem = stem.lstrip("0")
    return _Name(tuple(part for part in folders if part not in ("", ".", "..")), stem, extension)


def _candidates(keys: Iterable[str], names: Iterable[str]) -> dict[str, list[str]]:
    """For each key, the names with its stem whose folders end in its folders, or the reverse.

    `photos/beach/1.jpg` and `1` can both mean `beach/1.jpg`, and `city/1.jpg` cannot.
    """
    in_folder: dict[tuple[tuple[str, ...], str], list[str]] = {}
    in_longer_path: dict[tuple[tuple[str, ...], str], list[str]] = {}
    for name in names:
        folders, stem, _ = _parse(name)
        in_folder.setdefault((folders, stem), []).append(name)
        for start in range(1, len(folders) + 1):
            in_longer_path.setdefault((folders[start:], stem), []).append(name)
    found = {}
    for key in keys:
        folders, stem, _ = _parse(key)
        if (folders, stem) in in_folder:
            found[key] = in_folder[folders, stem]
            continue
        found[key] = list(in_longer_path.get((folders, stem), ()))
        for start in range(1, len(folders) + 1):
            found[key] += in_folder.get((folders[start:], stem), ())
    return found


def _is_other_file(key: _Name, name: _Name) -> bool:
    if key.folders != name.folders:
        return True
    return bool(key.extension and name.extension) and key.extension != name.extension


def _match(keys: Sequence[str | None], rows_of: dict[str, list[int]]) -> _Match:
    """A key gets the rows of its exact name, or else those of the one name that can mean it."""
    distinct = dict.fromkeys(key for key in keys if key is not None)
    chosen = {key: key for key in distinct if key in rows_of}
    ambiguous = []
    if len(chosen) < len(distinct):
        # Where a folder's files are named exactly, a name that is merely similar is another file.
        exact_folders = {_parse(key).folders for key in chosen}
        candidates = _candidates(distinct, (name for name in rows_of if name not in distinct))
        claims = Counter(name for names in candidates.values() for name in names)
        for key, names in candidates.items():
            if key in chosen:
                continue
            if (parsed := _parse(key)).folders in exact_folders:
                names = [name for name in names if not _is_other_file(parsed, _parse(name))]
            if len(names) == 1 and claims[names[0]] == 1:
                chosen[key] = names[0]
            elif names:
                ambiguous.append(key)
    return _Match([rows_of[chosen[key]] if key in chosen else [] for key in keys], ambiguous)


def _unshared(values: Sequence[object], records: Sequence[Record]) -> list[str | None]:
    """Each record's alternative name as a string, unless another image has the same one."""
    pairs = {(str(value), str(record.id)) for value, record in zip(values, records, strict=True)}
    owners = Counter(value for value, _ in pairs)
    return [None if value is None or owners[str(value)] > 1 else str(value) for value in values]


def rows_by_image(
    names: Sequence[str], records: Sequence[Record], *, quiet: bool = False
) -> list[list[int]]:
    """For each record, the positions in `names` that name its image.

    One kind of name holds for the whole list: the id, the file name, a table's image_id or
    Karpathy's imgid, whichever fits the most images.
    """
    rows_of: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows_of.setdefault(name, []).append(row)
    ids = [str(record.id) for record in records]
    if all(image in rows_of for image in ids):
        return [rows_of[image] for image in ids]
    files = _unshared([record.file_name for record in records], records)
    if all(name in rows_of for name in files):
        return [rows_of[str(name)] for name in files]
    # An imgid is a small number, and so may pass for a COCO id. It counts only without those.
    numbers = [record.number if isinstance(record.id, str) else None for record in records]
    by_id = _match(ids, rows_of)
    by_file = _match(files, rows_of)
    by_other_id = _match(_unshared([record.other_id for record in records], records), rows_of)
    by_number = _match(_unshared(numbers, records), rows_of)
    best = max(by_id, by_file, by_other_id, by_number, key=lambda match: match.found)
    if quiet:
        return best.rows
    if best is by_number:
        note("matched the images by imgid, which must be that of this caption file")
    elif by_other_id.found == best.found and by_other_id.rows != best.rows:
        warn(
            f"names such as {names[0]!r} were matched to the images' file names. They also fit "
            "the table's image_id column, which pairs them differently. If that is what they "
            "mean, remove the table's column of file names."
        )
    if best.ambiguous:
        warn(
            f"nothing was matched to {some(best.ambiguous)}, because several images have that "
            "name. Give the folder and the extension on both sides."
        )
    return best.rows
