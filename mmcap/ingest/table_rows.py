"""The rows of a table in any file format, and the records that they make."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from mmcap.data.captions import ImageId, language_code, split_name
from mmcap.ingest.columns import Column, Reading, Table, choose_columns
from mmcap.ingest.records import Corpus, ReadOptions, Record
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some

MISSING = ()  # a cell that a short line lacks

_ESCAPE = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
_STRING = rf"""u?(?:'(?:[^'\\\n]|{_ESCAPE})*+'|"(?:[^"\\\n]|{_ESCAPE})*+")"""
# Python separates the strings by commas, and NumPy by spaces.
_STRINGS = rf"\s*(?:{_STRING}(?:\s*,\s*|\s+))*(?:{_STRING}\s*)?"
_LIST = re.compile(rf"\[{_STRINGS}\]|\((?=\s*{_STRING}\s*,){_STRINGS}\)")
_BROKEN_LIST = re.compile(r"""\[\s*(?:\{\s*|\[\s*)?['"](?:.*\]$|.*['"]\s*,\s*['"])""", re.DOTALL)
_TEXT_KEYS = ("caption", "raw", "text")


class Row(NamedTuple):
    where: str  # for messages, such as "captions.csv, line 3"
    image: ImageId
    captions: list[str] | None  # None if the source has no place for them
    language: str = ""
    split: str = ""
    other_id: ImageId | None = None
    file_name: str | None = None


def _parse_list(text: str, where: str) -> Any:
    """The list that the text spells in JSON, Python or NumPy, or else the text itself."""
    stripped = text.strip()
    if not stripped.startswith(("[", "(")):
        return text
    with suppress(ValueError):
        items = from_json(stripped)
        if not items or any(isinstance(item, str | dict) for item in items):
            return items
    if _LIST.fullmatch(stripped):
        with suppress(ValueError, SyntaxError):
            items = [ast.literal_eval(item) for item in re.findall(_STRING, stripped)]
            "".join(items).encode()  # this refuses escapes of lone surrogates
            return items
    if _BROKEN_LIST.match(stripped):
        raise MmcapError(
            f"{where}: {text[:60]!r} looks like a list of captions, but is not a valid list of "
            "strings. Correct it, or give each caption a row of its own."
        )
    return text


def captions_in(cell: Any, where: str) -> list[str]:
    """The captions of a cell. An object such as `{"raw": "A dog."}` counts as its text."""
    if isinstance(cell, str):
        cell = _parse_list(cell, where)
    captions = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, dict) and (keys := [key for key in _TEXT_KEYS if key in item]):
            captions += captions_in(item[keys[0]], where)
        elif isinstance(item, str):
            captions.append(item)
        elif item not in (None, MISSING):
            raise MmcapError(f"{where}: {item!r:.60} is no text. Put it in quotation marks.")
    return captions


def image_id(value: Any, where: str) -> ImageId:
    if type(value) is list and len(value) == 1:
        value = value[0]
    if type(value) is float and value.is_integer():  # as pandas writes a column of numbers
        return int(value)
    if type(value) not in (str, int) or value == "":
        raise MmcapError(f"{where}: the image is {value!r:.60}. Give its name or its number.")
    return value


def _label(column: Column | None, row: int, where: str) -> str:
    value = (column.cells[row] or "") if column else ""
    if not isinstance(value, str):
        raise MmcapError(f"{where}: {value!r:.60} is no text. Put it in quotation marks.")
    return value


def _alias(column: Column | None, row: int) -> Any:
    value = column.cells[row] if column else None
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) in (str, int) and value != "" else None


def check_cells(table: Table, reading: Reading) -> None:
    """Refuse lines that are too short, and long ones unless only the caption can be too long."""
    for column in filter(None, [reading.image, *reading.captions[:1]]):
        if MISSING in column.cells:
            where = table.places[column.cells.index(MISSING)]
            names = some((column.name for column in table.columns), 10)
            raise MmcapError(f"{where}: expected {names}, but the line ends before {column.name}.")
    if len(table.overlong) == len(table.places) > 1:
        raise MmcapError(f"{table.path} has more columns than headings. Give each a heading.")
    if table.overlong and reading.captions != table.columns[-1:]:
        raise MmcapError(
            f"{table.overlong[0]} has more than {len(table.columns)} cells. Put quotation marks "
            "around any text that holds the separator."
        )
    if table.overlong:
        warn(f"read the separator as part of the caption in {some(table.overlong, 3)}")


def describe(table: Table, reading: Reading) -> str:
    """The table's format, and what each column that is read gives."""
    roles: dict[str, Sequence[Column | None]] = {
        "image": [reading.image],
        "caption": reading.captions,
        "language": [reading.language],
        "split": [reading.split],
    }
    parts = [table.format] if reading.image else [table.format, "rows in their order"]
    for role, columns in roles.items():
        if names := [column.name for column in columns if column]:
            parts.append(f"{role} from column {some(names)}")
    used = [*vars(reading).values(), *reading.captions]
    if unread := [column.name for column in table.columns if column not in used]:
        parts.append(f"not used: {some(unread, 10)}")
    return "; ".join(parts)


def _rows(table: Table, reading: Reading) -> Iterator[Row]:
    """A row for each of the table's, and each language if the columns have their own."""
    by_language: dict[str, list[Column]] = {} if reading.captions else {"": []}
    for column in reading.captions:
        by_language.setdefault(column.language, []).append(column)
    for row, where in enumerate(table.places):
        file_name = _alias(reading.file_name, row)
        for language, columns in by_language.items():
            texts = [text for column in columns for text in captions_in(column.cells[row], where)]
            yield Row(
                where,
                image_id(reading.image.cells[row], where) if reading.image else row + 1,
                texts if columns else None,
                language_code(language or _label(reading.language, row, where)),
                split_name(_label(reading.split, row, where)),
                _alias(reading.other_id, row),
                None if file_name is None else str(file_name),
            )


def rows_of(tables: Iterable[Table], options: ReadOptions) -> Iterator[list[Row]]:
    """The rows of each table. A reading that several tables share is reported once."""
    reported = set()
    for table in tables:
        if not table.places:
            yield []
            continue
        check_cells(table, reading := choose_columns(table, options))
        if (description := describe(table, reading)) not in reported:
            reported.add(description)
            note(f"{table.path.name}: {description}")
        yield list(_rows(table, reading))


def corpus_of(rows: list[Row], options: ReadOptions, layout: str, *, ordered: bool) -> Corpus:
    """Group rows by image and split. `ordered` says that they come in an order the user knows."""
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
        if has_languages and any(row.captions or ()) and not (row.language or options.lang):
            raise MmcapError(f"{row.where}: the language is empty. Fill it in, or pass --lang.")
        if (key := (str(row.image), split)) not in records:
            records[key] = Record(row.image, split, {}, row.file_name, other_id=row.other_id)
        if row.captions is not None:
            own = records[key].captions
            own.setdefault(row.language or options.language, []).extend(row.captions)
    corpus = list(records.values())
    return Corpus(corpus, None, layout=layout) if ordered else Corpus(corpus, layout=layout)
