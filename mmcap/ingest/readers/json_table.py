"""Tables in JSON: a list of rows, JSON Lines, `{split: [rows]}` and `{id: captions}`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmcap.base.errors import MmcapError, some
from mmcap.base.files import parse_json, split_lines
from mmcap.data.names import language_code, split_name
from mmcap.ingest.readers.cells import captions_in
from mmcap.ingest.readers.columns import Columns, find_columns
from mmcap.ingest.readers.finding import split_in
from mmcap.ingest.readers.rows import Row, image_id, note_unread, parse_row

SUFFIXES = (".json", ".jsonl", ".ndjson")

_LAYOUTS = "a list of rows, JSON Lines, {split: [rows]} or {id: captions}"
_find_columns = lru_cache(find_columns)

Entry = tuple[str, Any]  # where a row is, and its object


def _columns_of(content: Any) -> Columns | None:
    if not isinstance(content, dict):
        return None
    keys = tuple(content)
    columns = _find_columns(keys)
    if columns and isinstance(content[keys[columns.image]], list):
        # A medical report covers several views, so another key has to identify it.
        others = tuple("" if place == columns.image else key for place, key in enumerate(keys))
        return _find_columns(others) or columns
    return columns


def _is_coco_result(content: Any) -> bool:
    return (
        isinstance(content, dict) and "image_id" in content and type(content.get("caption")) is str
    )


def _parse_objects(path: Path, entries: Iterable[Entry], as_results: bool) -> Iterator[Row]:
    """A row for each object. Results may have any other keys."""
    for number, (where, content) in enumerate(entries):
        if as_results and _is_coco_result(content):
            lang = language_code(content["lang"]) if type(content.get("lang")) is str else ""
            yield Row(where, image_id(content["image_id"], where), [content["caption"]], lang)
            continue
        if (columns := _columns_of(content)) is None:
            raise MmcapError(f'{where}: expected {{"image": ..., "caption": ...}}.')
        if not as_results and (number == 0 or not columns.captions):
            note_unread(path, list(content), columns)
        yield parse_row(where, list(content.values()), columns)


def _numbered(prefix: object, objects: Iterable[Any]) -> Iterator[Entry]:
    return ((f"{prefix}, entry {number}", one) for number, one in enumerate(objects, 1))


def _holds_rows(key: str, value: Any) -> bool:
    """Whether the value lists rows that name their own images, rather than captions of `key`."""
    if not isinstance(value, list) or not value or not (columns := _columns_of(value[0])):
        return False
    is_numbered_caption = list(value[0])[columns.image] == "id" and not split_in(key)
    return str(list(value[0].values())[columns.image]) != key and not is_numbered_caption


def _refuse_repeated_keys(path: Path, text: str) -> None:
    """A JSON parser keeps only the last value of a repeated key."""
    counts = Counter(key for key, _ in json.loads(text, object_pairs_hook=list))
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise MmcapError(f"{path} repeats the key {some(repeated)}. Join the values in one list.")


def published_format(content: Any) -> str | None:
    """Recognise the JSON of COCO and of Karpathy, which have readers of their own."""

    def has(key: str, field: str) -> bool:
        objects = content.get(key) if isinstance(content, dict) else None
        return isinstance(objects, list) and any(type(x) is dict and field in x for x in objects)

    if has("annotations", "image_id") or (has("images", "id") and "annotations" in content):
        return "coco"
    return "karpathy" if has("images", "sentences") else None


def _keyed_rows(path: Path, content: dict[str, Any], as_results: bool) -> Iterator[Row]:
    groups = {key: value for key, value in content.items() if _holds_rows(key, value)}
    if groups and all(map(split_in, groups)):
        entries = (one for key in groups for one in _numbered(f"{path}, {key}", groups[key]))
        splits = (split_name(key) for key in groups for _ in groups[key])
        for row, split in zip(_parse_objects(path, entries, as_results), splits, strict=True):
            yield row._replace(split=row.split or split)
    elif len(groups) == 1:  # as in {"data": [rows]}
        yield from _parse_objects(path, _numbered(path, *groups.values()), as_results)
    elif groups or (content and all(split_name(k) in ("train", "val", "test") for k in content)):
        raise MmcapError(f"{path} has the keys {some(content)}. It needs to be {_LAYOUTS}.")
    else:
        for key, value in content.items():
            where = f"{path}, key {key!r:.60}"
            yield Row(where, image_id(key, where), captions_in(value, where))


def _coco_captions(path: Path, content: dict[str, Any]) -> Iterator[Row]:
    """The annotations of a COCO captions file, in the order of its images."""
    images = content["images"] if isinstance(content.get("images"), list) else []
    places = {str(one.get("id")): n for n, one in enumerate(images) if isinstance(one, dict)}
    found = _parse_objects(path, _numbered(path, content["annotations"]), as_results=True)
    return iter(sorted(found, key=lambda row: places.get(str(row.image), len(images))))


def rows(path: Path, text: str, *, as_results: bool = False) -> Iterator[Row]:
    """The rows of a JSON table. Results may have any other keys, and may be COCO captions."""
    start = text.lstrip()
    first_line = start.partition("\n" if "\n" in start else "\r")[0].rstrip()
    is_one_line = len(first_line) == len(start.rstrip())
    is_json_lines = first_line.startswith("{") and first_line.endswith("}")
    if is_json_lines and not is_one_line:
        lines = enumerate(split_lines(text, path), 1)
        places = ((f"{path}, line {number}", line) for number, line in lines if line.strip())
        objects = ((where, parse_json(line, where)) for where, line in places)
        return _parse_objects(path, objects, as_results)
    where = f"{path}, line 1" if is_json_lines else str(path)
    content = parse_json(text, where) if start else []
    if isinstance(content, list):
        return _parse_objects(path, _numbered(path, content), as_results)
    if not isinstance(content, dict):
        raise MmcapError(f"{path} holds a single value. It needs to be {_LAYOUTS}.")
    if as_results and isinstance(content.get("annotations"), list):
        return _coco_captions(path, content)
    if format := published_format(content):
        raise MmcapError(f"{path} is in the {format} format. Name that instead of `table`.")
    if _columns_of(content) and not any(_holds_rows(*item) for item in content.items()):
        return _parse_objects(path, [(where, content)], as_results)
    _refuse_repeated_keys(path, text)
    return _keyed_rows(path, content, as_results)
