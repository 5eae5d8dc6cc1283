"""The one table reader: delimited text, JSON in its usual layouts, and Parquet."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.data.captions import ImageId
from mmcap.ingest import delimited, shards
from mmcap.ingest.columns import Column, Table, is_heading
from mmcap.ingest.paths import split_in
from mmcap.ingest.records import ReadOptions
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import parse_json, read_text, split_lines, suffix_of

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_LAYOUTS = "a list of rows, JSON Lines, {split: [rows]} or {id: captions}"

Entry = tuple[str, Any]  # where a row is, and its value in JSON


def _answers(turns: Any) -> list[Any]:
    """The assistant's turns of a conversation, in LLaVA's or ShareGPT's spelling."""
    return [
        turn.get("value", turn.get("content"))
        for turn in (turns if isinstance(turns, list) else [])
        if isinstance(turn, dict) and turn.get("from", turn.get("role")) in ("gpt", "assistant")
    ]


def _with_published_captions(table: Table, options: ReadOptions) -> Table:
    """Bring the nested captions of conversations and of Crossmodal-3600 into columns."""
    if options.caption_column is not None:
        return table
    names, format, columns = [column.name for column in table.columns], table.format, []
    for column in table.columns:
        cells = column.cells
        if column.name in ("conversations", "messages") and any(map(_answers, cells)):
            format += " of conversations, whose captions are the assistant's turns"
            column = Column("conversations", list(map(_answers, cells)), is_caption=True)
        elif column.name == "images" and {"conversations", "messages"} & set(names):
            column = Column(
                "images", [x[0] if type(x) is list and len(x) == 1 else x for x in cells]
            )
        elif "image/key" in names and any(isinstance(cell, dict) for cell in cells):
            format = f"{table.format} of Crossmodal-3600"
            captions = [cell.get("caption") if isinstance(cell, dict) else None for cell in cells]
            column = Column(f"{column.name}.caption", captions, True, language=column.name)
        columns.append(column)
    return replace(table, format=format, columns=columns)


def _as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return {str(n): cell for n, cell in enumerate(value if type(value) is list else [value], 1)}


def table_of(path: Path, format: str, entries: Sequence[Entry], options: ReadOptions) -> Table:
    """A table of objects, or one without headings of lists or texts."""
    places, rows = [where for where, _ in entries], [_as_object(value) for _, value in entries]
    keys = dict.fromkeys(key for row in rows for key in row)
    if len(keys) > 1000:
        raise MmcapError(f"the rows of {path} have over 1,000 keys. It needs to be {_LAYOUTS}.")
    columns = [Column(key, [row.get(key) for row in rows]) for key in keys]
    return _with_published_captions(Table(path, format, places, columns), options)


def _numbered(prefix: object, values: Iterable[Any]) -> list[Entry]:
    return [(f"{prefix}, entry {number}", value) for number, value in enumerate(values, 1)]


def published_format(content: Any) -> str | None:
    """Recognise the JSON of COCO and of Karpathy, which have readers of their own."""

    def has(key: str, field: str) -> bool:
        objects = content.get(key) if isinstance(content, dict) else None
        return isinstance(objects, list) and any(type(x) is dict and field in x for x in objects)

    if has("annotations", "image_id") or (has("images", "id") and "annotations" in content):
        return "coco"
    return "karpathy" if has("images", "sentences") else None


def _published_entries(path: Path, content: dict[str, Any], format: str) -> list[Entry]:
    """Karpathy's images, or COCO's annotations in the order of its images."""
    images = content["images"] if isinstance(content.get("images"), list) else []
    if format == "karpathy":
        return _numbered(path, images)
    order = {str(image.get("id")): n for n, image in enumerate(images) if type(image) is dict}

    def place(entry: Entry) -> int:
        image = entry[1].get("image_id") if isinstance(entry[1], dict) else None
        return order.get(str(image), len(images))

    return sorted(_numbered(path, content["annotations"] or []), key=place)


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _holds_rows(key: str, objects: list[dict[str, Any]], is_alone: bool) -> bool:
    """Whether the objects are rows of any images, rather than the captions of the image `key`."""
    names = [
        str(x) for name, x in objects[0].items() if name != "id" and is_heading(name, ("image",))
    ]
    if names:
        return key not in names
    return bool(split_in(key)) or (is_alone and key.replace("_", "").isalpha())


def _transposed(content: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of `{heading: cells}`, whose cells are in a list, or by row as pandas has them."""
    if not all(isinstance(cells, list | dict) for cells in content.values()):
        return None
    columns = [
        cells if isinstance(cells, dict) else dict(enumerate(cells)) for cells in content.values()
    ]
    if any(cells.keys() != columns[0].keys() for cells in columns):
        return None
    return [dict(zip(content, (x[row] for x in columns), strict=True)) for row in columns[0]]


def _keyed_entries(path: Path, text: str, content: dict[str, Any]) -> list[Entry]:
    """The rows of `{split: [rows]}`, `{"data": [rows]}`, a single row or `{id: captions}`."""
    # A JSON parser keeps only the last value of a repeated key.
    counts = Counter(key for key, _ in json.loads(text, object_pairs_hook=list))
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise MmcapError(f"{path} repeats the key {some(repeated)}. Join the values in one list.")
    lists = {key: value for key, value in content.items() if _are_objects(value)}
    groups = {key: x for key, x in lists.items() if _holds_rows(key, x, len(lists) == 1)}
    if groups and all(map(split_in, groups)):
        return [
            (where, {"split": key} | row)
            for key, rows in groups.items()
            for where, row in _numbered(f"{path}, {key}", rows)
        ]
    if len(groups) == 1:
        return _numbered(path, *groups.values())
    if groups or (content and all(key in ("train", "val", "test") for key in content)):
        raise MmcapError(f"{path} has the keys {some(content)}. It needs to be {_LAYOUTS}.")
    if any(map(is_heading, list(content)[:100])):
        if rows := _transposed(content):
            return _numbered(path, rows)
        return [(f"{path}, line 1", content)]
    entries: list[Entry] = []
    for key, value in content.items():
        rows = value if isinstance(value, list) else [value]
        if not _are_objects(rows):
            rows = [{"caption": value}]
        entries += [(f"{path}, key {key!r:.60}", row | {"image": key}) for row in rows]
    return entries


def _read_json(path: Path, text: str, options: ReadOptions) -> Table:
    start = text.strip()
    first_line = start.partition("\n" if "\n" in start else "\r")[0].rstrip()
    if first_line.startswith("{") and first_line.endswith("}") and first_line != start:
        lines = enumerate(split_lines(text, path), 1)
        places = ((f"{path}, line {number}", line) for number, line in lines if line.strip())
        return table_of(path, "JSON Lines", [(x, parse_json(y, x)) for x, y in places], options)
    content = parse_json(text, path) if start else []
    if isinstance(content, list):
        entries = _numbered(path, content)
    elif not isinstance(content, dict):
        raise MmcapError(f"{path} holds a single value. It needs to be {_LAYOUTS}.")
    elif not (format := published_format(content)):
        entries = _keyed_entries(path, text, content)
    elif options.purpose == "results" or any(options.columns.values()):
        entries = _published_entries(path, content, format)
    else:
        raise MmcapError(f"{path} is in the {format} format. Name that instead of `table`.")
    return table_of(path, "JSON", entries, options)


def read_parquet(path: Path, ids: Sequence[ImageId], options: ReadOptions) -> Table:
    """The images' `ids` stand in the place of the photographs, if the file has any."""
    names, texts, photo = shards.parquet_columns(path)
    rows = list(shards.parquet_rows(path, texts))
    columns = [Column(name, [row.get(name) for row in rows]) for name in names]
    if photo:
        columns[names.index(photo)] = Column(photo if "image" in texts else "image", list(ids))
    places = [f"{path}, row {number}" for number in range(1, len(rows) + 1)]
    return _with_published_captions(Table(path, "Parquet", places, columns), options)


def is_json(path: Path, text: str) -> bool:
    return suffix_of(path) in JSON_SUFFIXES or text.lstrip().startswith(('{"', "{\n", "{\r", "[{"))


def read_table_text(path: Path, encoding: str | None) -> str:
    """JSON may be one long line. Any other file is refused early if it has such a line."""
    return read_text(path, encoding, has_lines=suffix_of(path) not in JSON_SUFFIXES)


def table_in(path: Path, text: str, options: ReadOptions) -> Table:
    if is_json(path, text):
        return _read_json(path, text, options)
    return delimited.read_delimited(path, split_lines(text, path), options)


def read_table(path: Path, options: ReadOptions) -> Table:
    if shards.is_parquet(path):
        return read_parquet(path, shards.parquet_ids([path], path)[0], options)
    return table_in(path, read_table_text(path, options.encoding), options)
