"""A table, and which of its columns hold the image, the caption, the language and the split.

A column is read only if the user names it, or if it is the one plausible choice.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmcap.data.captions import split_name
from mmcap.ingest.records import IMAGE_EXTENSION, ColumnName, ReadOptions
from mmcap.io.errors import MmcapError
from mmcap.text.tokenizer import UNSPACED

FILE_OR_URL = re.compile(rf"[^\t]*{IMAGE_EXTENSION}(?:[.\d]*#\d+)?|\w+://[^\t]+")
IDENTIFIER = re.compile(r"(?=\D*\d)[\w./:#\\-]+", re.ASCII)

_PREDICTION = "prediction pred hypothesis hyp generatedcaption generatedtext"
# For each role, its headings from the clearest to the vaguest.
_HEADINGS = {
    "image": "image imageid imagename imagefile imagepath filename file filepath img imgid photo "
    "picture path cocoid id key imageurl url",
    "row": "imagekey questionid line",  # in Crossmodal-3600, LLaVA's answers and our translations
    "other id": "imageid cocoid imgid",
    "file name": "filename imagefilename",
    "caption": "caption comment description sentence text report txt title raw translation "
    + _PREDICTION,
    "prediction": _PREDICTION + " output",
    "language": "language lang",
    "split": "split subset set",
    "metadata": "error errormessage licen[cs]e tag keyword categor(y|ie) class nbest object",
}
# A layout that has the first column also has the second, whose sentences are a model's input.
_INPUTS = {"line": "source", "questionid": "prompt", "conversations": "system"}
_SAMPLE = 200  # cells


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # its heading, its dotted path, or else its position
    cells: list[Any]
    is_caption: bool = False  # by the table's published layout
    language: str = ""


@dataclass(frozen=True)
class Table:
    path: Path
    format: str  # for messages, such as "JSON Lines"
    places: list[str]  # of the rows, such as "captions.csv, line 3"
    columns: list[Column]
    overlong: list[str] = field(default_factory=list)  # rows whose last cell took in spare ones
    may_be_cut: bool = False  # its separator also occurs in sentences


@dataclass(frozen=True)
class Reading:
    """The columns that are read. Without `image`, the rows are taken in their order."""

    image: Column | None
    captions: list[Column]
    language: Column | None
    split: Column | None
    other_id: Column | None  # an image_id beside a column of file names
    file_name: Column | None  # a column of file names beside an image_id


def simplified(heading: str) -> str:
    """A heading in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading)).lower()


def headed(columns: Sequence[Column], role: str) -> list[Column]:
    """The columns with the clearest heading for a role. Captions may be numbered."""
    names = [simplified(column.name) for column in columns]
    for heading in _HEADINGS[role].split():
        pattern = re.compile(heading + (r"(s|\d*)" if role == "caption" else "s?"))
        if found := [x for x, name in zip(columns, names, strict=True) if pattern.fullmatch(name)]:
            return found
    return []


@lru_cache(1024)
def is_heading(text: str, roles: tuple[str, ...] = ("image", "row", "caption", "split")) -> bool:
    return any(headed([Column(text, [])], role) for role in roles)


def is_sentence(cell: Any, fewest_words: int = 2) -> bool:
    """Whether a cell holds words in a row, unlike a number, a URL, a name or a list of tags."""
    if isinstance(cell, list):
        return 2 * sum(is_sentence(item, fewest_words=3) for item in cell) > len(cell)
    if not isinstance(cell, str) or cell.startswith("{") or FILE_OR_URL.fullmatch(cell):
        return False
    words = [word for word in cell.split() if word[0].isalpha()]
    count = len(words) + len(UNSPACED.findall(cell)) // 4
    if cell.endswith((".", "!", "?", "。")):
        return count > 1
    is_name = count < 5 and all(word[0].isupper() for word in words)
    phrases = len(re.split(r"[,;|，、]", cell))
    return count >= fewest_words and not is_name and (phrases == 1 or count > 2 * phrases)


def _is_file(cell: Any) -> bool:
    return isinstance(cell, str) and bool(FILE_OR_URL.fullmatch(cell))


def _is_text(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_text, cell))
    return isinstance(cell, str) and not (_is_file(cell) or IDENTIFIER.fullmatch(cell))


def _is_split(cell: Any) -> bool:
    return isinstance(cell, str) and split_name(cell) in ("train", "restval", "val", "test")


def _sample(column: Column) -> list[Any]:
    filled = [cell for cell in column.cells if cell or cell == 0]
    return filled[:: len(filled) // _SAMPLE + 1]


def _share(column: Column, test: Callable[[Any], bool]) -> float:
    cells = _sample(column)
    return sum(map(test, cells)) / max(1, len(cells))


def _inner(cell: Any, key: str) -> Any:
    """One step of a dotted path. In a list, a number counts from 1 and a key reads every item."""
    if isinstance(cell, list) and key.isdecimal():
        return cell[int(key) - 1] if 0 < int(key) <= len(cell) else None
    if isinstance(cell, list):
        return [_inner(item, key) for item in cell]
    return cell.get(key) if isinstance(cell, dict) else None


def _leaves(columns: Sequence[Column]) -> Iterator[Column]:
    """The columns, with each field of a nested object as a column of its own."""
    for column in columns:
        items = [x for cell in _sample(column) for x in (cell if type(cell) is list else [cell])]
        keys = dict.fromkeys(key for item in items if isinstance(item, dict) for key in item)
        if not keys:
            yield column
        for key in list(keys)[:_SAMPLE]:
            cells = [_inner(cell, key) for cell in column.cells]
            yield from _leaves([Column(f"{column.name}.{key}", cells)])


def _question(table: Table, problem: str, columns: Sequence[Column], advice: str) -> MmcapError:
    """An error that shows a cell of each column."""
    lines = [f"{table.path} {problem}:"]
    for column in list(columns)[:40]:
        name = column.name
        if sum(other.name == name for other in columns) > 1 and column in table.columns:
            name += f" (column {table.columns.index(column) + 1})"
        lines.append(f"  {name}: {next(iter(_sample(column)), '')!r:.80}")
    return MmcapError("\n".join([*lines, advice]))


def _option(role: str, options: ReadOptions) -> str:
    if options.purpose == "results":
        return "--results-column" if role == "caption" else f"--results-{role}-column"
    return f"--{role}-column"


def _find(table: Table, name: str) -> Column | None:
    """The one column with this position, heading or dotted path."""
    if name.isdecimal():
        return table.columns[int(name) - 1] if 0 < int(name) <= len(table.columns) else None
    for spelling in (str, simplified):
        if found := [x for x in table.columns if spelling(x.name) == spelling(name)]:
            return found[0] if len(found) == 1 else None
    outer, _, key = name.rpartition(".")
    if outer and (column := _find(table, outer)):
        inner = Column(name, [_inner(cell, key) for cell in column.cells])
        return inner if _sample(inner) else None
    return None


def _named(table: Table, name: ColumnName, option: str) -> list[Column]:
    """The columns that an option names: one, several with commas, or none."""
    if name is None or name == "none":
        return []
    whole = _find(table, str(name))
    found = [whole] if whole else [_find(table, part.strip()) for part in str(name).split(",")]
    if None in found or (len(found) > 1 and option != "--caption-column"):
        advice = f"Give {option} a heading, a dotted path, or a position counted from 1."
        columns = list(_leaves(table.columns))
        raise _question(table, f"has no single column {name!r}. It has", columns, advice)
    return [column for column in found if column]


def _image_candidates(columns: Sequence[Column]) -> list[Column]:
    # A medical report lists several views, so another column has to identify it.
    single = [x for x in columns if not _share(x, lambda cell: isinstance(cell, list | dict))]
    found = headed(single, "image")
    if found and simplified(found[0].name) not in ("id", "key"):
        return found
    files = [column for column in _leaves(columns) if _share(column, _is_file) > 0.8]
    if found:  # an id that is finer than the files numbers the captions, perhaps
        count = len(set(map(str, found[0].cells)))
        return found + [x for x in files if 1 < len(set(map(str, x.cells)) - {"", "None"}) < count]
    return files or headed(single, "row") or headed(columns, "image")


def _captions(table: Table, columns: Sequence[Column], options: ReadOptions) -> list[Column]:
    """The columns that the layout or the headings give as captions, unless they have rivals."""
    found = [column for column in columns if column.is_caption] or headed(columns, "caption")
    if not found and not headed(table.columns, "image"):
        # Without any heading that we know, a table may have one text, alone or beside file names.
        texts = [x for x in columns if _share(x, _is_text) or not _sample(x)]
        if len(texts) > 1 and not table.may_be_cut:
            texts = [column for column in texts if _share(column, is_sentence)]
        has_files = any(_share(column, _is_file) > 0.8 for column in table.columns)
        found = texts if len(texts) == 1 and (has_files or len(table.columns) == 1) else []
    inputs = {_INPUTS.get(simplified(column.name)) for column in table.columns}
    others = [x for x in columns if x not in found and simplified(x.name) not in inputs]
    rivals = [
        column
        for column in _leaves([x for x in others if not headed([x], "metadata")])
        if _share(column, _is_text if headed([column], "prediction") else is_sentence) > 1 / 3
        and all(column.cells != other.cells for other in found)
    ]
    names = [simplified(column.name) for column in found if not column.is_caption]
    is_series = len(set(names)) == len(names) and sum(not x[-1].isdigit() for x in names if x) < 2
    advice = f"Name the one to read with {_option('caption', options)}"
    if table.columns and table.columns[0].name == "1" and options.purpose != "data set":
        advice += ", or pass --as-is to take each whole line as a sentence"
    if found and (rivals or not is_series or (len(found) > 1 and options.purpose == "results")):
        problem = "has several columns that could hold the captions"
        raise _question(table, problem, found + rivals, advice + ".")
    if not found and any(_share(column, _is_text) for column in _leaves(columns)):
        problem = "is a table, and no heading says which column holds the captions"
        raise _question(table, problem, list(_leaves(table.columns)), advice + ".")
    return found


def _check_unordered(table: Table, unread: Sequence[Column], options: ReadOptions) -> None:
    """Without a column of images the rows count by their order, unless they may have ids."""
    may_be_ids = any(
        len(set(map(str, x.cells))) > 1 and _share(x, lambda c: type(c) in (str, int)) == 1
        for x in unread
        if not _share(x, is_sentence)
    )
    if options.purpose == "data set" or (may_be_ids and options.purpose != "ordered references"):
        option = _option("image", options)
        advice = f"Name it with {option}, or pass `{option} none` to number the rows in order."
        problem = "has no heading that says which column names the images"
        raise _question(table, problem, list(_leaves(table.columns)), advice)


def choose_columns(table: Table, options: ReadOptions) -> Reading:
    """The one plausible reading of a table, or an error that names the option which chooses."""
    names = options.columns
    named = {role: _named(table, name, _option(role, options)) for role, name in names.items()}
    unread = [x for x in table.columns if not any(x in own for own in named.values())]

    def take(role: str, candidates: Sequence[Column]) -> Column | None:
        found = candidates if names.get(role) is None else named[role]
        if len(found) > 1:
            problem = f"has several columns that could give the {role}"
            raise _question(table, problem, found, f"Choose one with {_option(role, options)}.")
        unread[:] = [column for column in unread if column not in found]
        return found[0] if found else None

    image = take("image", _image_candidates(unread))
    language = take("language", headed(unread, "language")[:1])
    splits = [x for x in unread if _share(x, _is_split) == 1 and not is_heading(x.name)]
    splits = headed(unread, "split") or splits
    split = take("split", splits[:1] if options.purpose == "results" else splits)
    other_id = take("other id", headed(unread, "other id")[:1])
    file_name = take("file name", headed(unread, "image" if named["image"] else "file name")[:1])
    captions = named["caption"] if names["caption"] else _captions(table, unread, options)
    if image is None and names["image"] is None:
        _check_unordered(table, [x for x in unread if x not in captions], options)
    return Reading(image, captions, language, split, other_id, file_name)
