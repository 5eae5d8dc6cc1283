"""IAPR-TC12: a file of loose XML for each image and language, and the published split lists."""

import html
import re
from pathlib import Path, PureWindowsPath

from mmcap.base import limits
from mmcap.base.console import note
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import decode_all, listing, read_bytes, read_names
from mmcap.data.names import language_code, split_name
from mmcap.ingest.readers.finding import check_folder, named
from mmcap.ingest.records import Corpus, ReadOptions, Record, merge_records
from mmcap.ingest.splits import listed_splits

FOLDERS = r"annotations_complete_[a-z]{3}"
# A description ends at the next tag, whichever that is, since closing tags go missing.
_DESCRIPTION = re.compile(r"<description>((?:[^<]|<(?![/a-z]))*)", re.IGNORECASE)


def _image_id(name: str) -> str:
    return f"{PureWindowsPath(name).stem}.jpg"


def _describe(document: str, all_clauses: bool) -> list[str]:
    """The clauses of a description are about different things, so they make one caption."""
    match = _DESCRIPTION.search(document)
    clauses = html.unescape(match[1] if match else "").split(";")
    clauses = [" ".join(clause.split()) for clause in clauses if clause.strip()]
    return ["; ".join(clauses)] if all_clauses and clauses else clauses[:1]


def _read_language(folder: Path, options: ReadOptions) -> list[Record]:
    code = folder.name.rpartition("_")[2]
    parts = [part for part in listing(folder) if part.is_dir()]
    files = [file for part in parts for file in named(part, rf"\d+\.{code}")]
    files.sort(key=lambda file: int(file.stem))
    contents = ((file, read_bytes(file, limits.IMAGE_TEXT)) for file in files)
    documents = decode_all(contents, options.encoding)
    texts = [_describe(document, options.all_clauses) for document in documents]
    if empty := [file.name for file, own in zip(files, texts, strict=True) if not own]:
        note(f"{folder.name} has no description in {some(empty)}")
    return [
        Record(_image_id(file.name), None, {language_code(code): own})
        for file, own in zip(files, texts, strict=True)
    ]


def read(path: Path, options: ReadOptions) -> Corpus:
    check_folder(path, "annotations_complete_eng")
    if not (folders := named(path, FOLDERS)):
        raise MmcapError(f"{path} holds no folder such as annotations_complete_eng.")
    records = merge_records(_read_language(folder, options) for folder in folders)
    lists = {}
    for file in named(path, r"iaprtc12_[a-z]+_list\.txt"):
        images = list(map(_image_id, read_names(file, options.encoding)))
        lists[split_name(file.name.split("_")[1])] = (file, images)
    return Corpus(listed_splits(records, lists) if lists else records)
