"""The rows of a table in any file format, and the records that they make."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some
from mmcap.data.names import ImageId, language_code, split_name
from mmcap.ingest.readers.cells import captions_in
from mmcap.ingest.readers.columns import Columns
from mmcap.ingest.readers.finding import split_in
from mmcap.ingest.records import Corpus, ReadOptions, Record


class Row(NamedTuple):
    where: str  # for messages, such as "captions.csv, line 3"
    image: ImageId
    captions: list[str]
    language: str = ""
    split: str = ""
    other_id: ImageId | None = None
    file_name: str | None = None


def image_id(value: Any, where: str) -> ImageId:
    if type(value) is float and value.is_integer():  # as pandas writes a column of numbers
        return int(value)
    if type(value) not in (str, int) or value == "":
        raise MmcapError(f"{where}: the image is {value!r:.60}. Give its name or its number.")
    return value


def parse_row(where: str, cells: Sequence[Any], columns: Columns) -> Row:
    def label(place: int | None) -> str:
        value = "" if place is None else cells[place] or ""
        if not isinstance(value, str):
            raise MmcapError(f"{where}: {value!r:.60} is no text. Put it in quotation marks.")
        return value

    other_id = None if columns.other_id is None else cells[columns.other_id]
    if type(other_id) is float and other_id.is_integer():
        other_id = int(other_id)
    file_name = None if columns.file_name is None else cells[columns.file_name]
    return Row(
        where,
        image_id(cells[columns.image], where),
        [text for place in columns.captions for text in captions_in(cells[place], where)],
        language_code(label(columns.language)),
        split_name(label(columns.split)),
        other_id if type(other_id) in (str, int) and other_id != "" else None,
        file_name if type(file_name) is str and file_name else None,
    )


def note_unread(path: Path, headings: Sequence[str], columns: Columns) -> None:
    """Name the columns that are not read. If none has captions, one of them probably should."""
    unread = [name for n, name in enumerate(headings) if name and n not in columns.used]
    if unread and not columns.captions:
        raise MmcapError(
            f"{path} has the columns {some(headings, 10)}. Head the one with the captions "
            "`caption`, or for images without captions, keep only `image` and `split`."
        )
    if unread:
        note(f"{path.name}: did not read the columns {some(unread, 10)}")


def with_folder_splits(rows: list[Row], root: Path) -> list[Row]:
    """Take each image's split from its folder, if every image then has one."""
    if any(row.split for row in rows):
        return rows
    splits = [split_in(str(row.image).rpartition("/")[0]) or "" for row in rows]
    if all(splits):
        return [row._replace(split=split) for row, split in zip(rows, splits, strict=True)]
    if any(splits):  # a folder named train may just as well hold photographs of trains
        warn(
            f"the folders in {root} were not taken as splits, because "
            f"{rows[splits.index('')].image} is in none such as train, val or test"
        )
    return rows


def corpus_of(rows: Iterable[Row], options: ReadOptions, *, ordered: bool = True) -> Corpus:
    """Group rows by image and split. `ordered` says that they come in an order the user knows."""
    rows = list(rows)
    splits = {str(row.image): row.split for row in rows if row.split}
    has_languages = any(row.language for row in rows)
    lacking = [row.image for row in rows if not row.captions]
    if 0 < len(lacking) < len(rows):
        note(f"{len(lacking):,} rows or images have no caption: {some(lacking, 3)}")
    records: dict[tuple[str, str | None], Record] = {}
    for row in rows:
        split = row.split or splits.get(str(row.image))
        if splits and not split:
            raise MmcapError(f"{row.where}: {row.image} has no split, and other images have one.")
        if has_languages and any(row.captions) and not (row.language or options.lang):
            raise MmcapError(f"{row.where}: the language is empty. Fill it in, or pass --lang.")
        if (key := (str(row.image), split)) not in records:
            records[key] = Record(row.image, split, {}, row.file_name, other_id=row.other_id)
        records[key].captions.setdefault(row.language or options.language, []).extend(row.captions)
    corpus = list(records.values())
    return Corpus(corpus, disorder=None) if ordered else Corpus(corpus)
