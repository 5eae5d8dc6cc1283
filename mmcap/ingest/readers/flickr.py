"""Flickr8k and Flickr30k: `name.jpg#n<TAB>caption` lines or Kaggle's CSV, and any split lists."""

import re
from pathlib import Path

from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.base.files import listing, read_names, split_lines
from mmcap.data.names import split_name
from mmcap.ingest.readers import table_file
from mmcap.ingest.readers.finding import one_file
from mmcap.ingest.readers.rows import corpus_of
from mmcap.ingest.records import IMAGE_EXTENSION, Corpus, ReadOptions, Record
from mmcap.ingest.splits import listed_splits

FILES = r"(?!.*\.lemma\.).*token(\.txt)?|captions\.txt|results\.csv"
_LINE = re.compile(r'"?(?P<image>[^\t]+?)#\d+"?(?:[\s,;|]+(?P<caption>.*))?', re.DOTALL)
_NUMBERED = re.compile(r"[^\t,;|#]+#\d")
NUMBERED_FILE = re.compile(rf'"?[^\t,;|#]+{IMAGE_EXTENSION}#\d')
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')  # as a spreadsheet saves a cell
_SPLIT_LIST = re.compile(r"(?:.*[._-])?(?P<split>[a-z0-9]+?)_?images\.txt", re.IGNORECASE)


def _read_tokens(path: Path, lines: list[str], lang: str) -> list[Record]:
    captions: dict[str, list[str]] = {}
    for number, line in enumerate(lines, 1):
        if match := _LINE.fullmatch(line):
            if not match["caption"]:
                raise MmcapError(f"{path}, line {number}: the caption is empty. Remove the line.")
            quoted = _QUOTED.fullmatch(match["caption"])
            caption = quoted[1].replace('""', '"') if quoted else match["caption"]
            captions.setdefault(match["image"], []).append(caption)
        elif line and (captions or re.search(r"#\d|\.jpe?g", line, re.IGNORECASE)):
            raise MmcapError(
                f"{path}, line {number}: expected `name.jpg#0`, a tab and a caption, "
                f"but found {line[:60]!r}."
            )
        elif line:
            note(f"{path.name}, line {number}: skipped the heading {line[:60]!r}")
    if captions and all("\t" in text for texts in captions.values() for text in texts):
        raise MmcapError(f"{path} has a third column. Keep only the image and the caption.")
    return [Record(image, None, {lang: texts}) for image, texts in captions.items()]


def _find_splits(folder: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for file in listing(folder):
        if match := _SPLIT_LIST.fullmatch(file.name):
            split = split_name(match["split"])
            if splits.setdefault(split, file) != file:
                raise MmcapError(f"{splits[split]} and {file} both list {split}. Keep one.")
    return splits


def read(path: Path, options: ReadOptions) -> Corpus:
    file = one_file(path, FILES, "Flickr8k.token.txt or captions.txt")
    text = table_file.read_table_text(file, options.encoding)
    lines = [line.strip() for line in split_lines(text, file)]
    if any(map(_NUMBERED.match, lines[:100])):
        corpus = Corpus(_read_tokens(file, lines, options.language), disorder=None)
    else:
        corpus = corpus_of(table_file.rows_of_text(file, text), options)
    lists = {
        split: (list_file, read_names(list_file, options.encoding))
        for split, list_file in _find_splits(file.parent).items()
    }
    return Corpus(listed_splits(corpus.records, lists)) if lists else corpus
