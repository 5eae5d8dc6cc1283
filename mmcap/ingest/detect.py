"""Telling the format of `score --references` from the files' names and contents."""

from pathlib import Path

from pydantic_core import from_json

from mmcap.base.files import decode, listing, read_bytes, split_lines, suffix_of
from mmcap.data import store
from mmcap.ingest import shards, tfds
from mmcap.ingest.readers import coco, delimited, flickr, groundedtranslation, iapr, karpathy, table
from mmcap.ingest.readers.finding import named
from mmcap.ingest.readers.json_table import published_format

DATA_SET = "data set"
LINES = "lines"


def _of_folder(folder: Path) -> str:
    inner = [path for path in listing(folder) if path.is_dir()]
    if (folder / store.MANIFEST).exists() or (folder / store.MANIFEST).is_symlink():
        return DATA_SET
    if any((folder / task / "image_splits").is_dir() for task in (".", "task1", "task2")):
        return "multi30k"
    if any((folder / "data" / task / "image_splits").is_dir() for task in ("task1", "task2")):
        return "multi30k"
    if named(folder, iapr.FOLDERS):
        return "iapr"
    if any(named(path, groundedtranslation.FILES) for path in (folder, *inner)):
        return "groundedtranslation"
    if any((version / "features.json").is_file() for version in tfds.versions_in(folder)):
        return "tfds"
    if coco.files_in(folder):
        return "coco"
    if named(folder, flickr.FILES):
        return "flickr"
    if any(file.name != "dataset_info.json" for file in named(folder, karpathy.FILES)):
        return "karpathy"
    return "table"


def detect_format(path: Path, encoding: str | None) -> str:
    """The name of a reader, or DATA_SET, or LINES. The reader reports any fault in the file."""
    if path.is_dir():
        return _of_folder(path)
    suffix = suffix_of(path)
    if suffix in (".h5", ".hdf5"):
        return "groundedtranslation"
    if shards.is_shard(path) or suffix in (".jsonl", ".ndjson"):
        return "table"
    if path.exists() and not path.is_file():
        return LINES  # a pipe can be read only once
    text, _ = decode(read_bytes(path, has_lines=suffix != ".json"), path, encoding)
    if suffix == ".json":
        try:
            return published_format(from_json(text)) or "table"
        except ValueError:
            return "table"  # which may be JSON Lines
    lines = [line.strip() for line in split_lines(text, path) if line.strip()][:100]
    if any(map(flickr.NUMBERED_FILE.match, lines)):
        return "flickr"
    if suffix in table.SUFFIXES or delimited.has_captions(lines[:1]):
        return "table"
    return "table" if lines and lines[0].startswith('{"') else LINES
