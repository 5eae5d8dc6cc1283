"""WebDataset: tar files in which `KEY.jpg` has its captions in `KEY.txt` or `KEY.json`."""

import re
from collections.abc import Iterator
from pathlib import Path

from mmcap.base import limits
from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.base.files import decode_all, parse_json
from mmcap.ingest import shards
from mmcap.ingest.readers.columns import find_columns
from mmcap.ingest.readers.finding import relative_name, split_in
from mmcap.ingest.readers.rows import Row, corpus_of, parse_row
from mmcap.ingest.readers.sidecars import captions_of
from mmcap.ingest.records import IMAGE_EXTENSION, Corpus, ReadOptions

_TEXT = (".txt", ".text", ".caption")
_WANTED = r"(?i)\.(txt|text|caption|json)"


def _from_json(image: str, text: str, where: str) -> Row:
    """The captions and the language in a sample's JSON. Its other keys do not matter."""
    content = parse_json(text, where)
    fields = {"caption": content} if not isinstance(content, dict) else content
    fields = {key: x for key, x in fields.items() if not find_columns([key])} | {"image": image}
    columns = find_columns(list(fields))
    assert columns is not None
    return parse_row(where, list(fields.values()), columns)


def _rows(shard: Path, root: Path, encoding: str | None) -> Iterator[Row]:
    images: dict[str, str] = {}
    texts: dict[str, tuple[str, bytes]] = {}
    objects: dict[str, tuple[str, bytes]] = {}
    for key, extension, content in shards.tar_members(shard, root, _WANTED, limits.IMAGE_TEXT):
        is_image = re.fullmatch(IMAGE_EXTENSION, extension)
        if (is_image and images.get(key)) or (extension.lower() in _TEXT and key in texts):
            raise MmcapError(f"{key} has several photographs or several text files. Keep one.")
        if is_image:
            images[key] = key + extension
        elif content is not None:
            (texts if extension.lower() in _TEXT else objects)[key] = (key + extension, content)
        images.setdefault(key, "")  # a sample may lack its photograph
    captions = captions_of(texts.values(), encoding)
    objects = {key: file for key, file in objects.items() if key not in texts}
    decoded = dict(zip(objects, decode_all(objects.values(), encoding), strict=True))
    split = split_in(relative_name(shard, root)) or ""
    for key, image in images.items():
        if key in texts:
            yield Row(str(shard), image or key, captions[texts[key][0]], split=split)
        elif key in objects:
            row = _from_json(image or key, decoded[key], objects[key][0])
            if image or row.captions:
                yield row._replace(split=row.split or split)
        elif image:
            yield Row(str(shard), image, [], split=split)


def read(path: Path, options: ReadOptions) -> Corpus:
    if not (files := shards.shards_in(path, shards.is_tar)):
        raise MmcapError(f"found no .tar, .tar.gz or .tgz file at {path}.")
    rows = [row for file in files for row in _rows(file, path, options.encoding)]
    if rows and not any(row.captions for row in rows):
        note(f"found no caption in {path}: a sample needs a .txt file, or `caption` in its .json")
    return corpus_of(rows, options, ordered=False)
