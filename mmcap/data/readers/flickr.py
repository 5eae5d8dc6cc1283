"""Flickr8k's layout: `name.jpg#n<TAB>caption` lines, beside a list of images for each split."""

import re
from pathlib import Path

from mmcap.console import note
from mmcap.data.records import ReadOptions, Record
from mmcap.errors import MmcapError, some
from mmcap.files import read_lines, read_names

_LINE = re.compile(r'"?(?P<image>[^\t]+?)#\d+"?(?:[\s,;|]+(?P<caption>.*))?', re.DOTALL)
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')  # as a spreadsheet saves a cell
_SPLIT_LIST = re.compile(r"(?:.*[._-])?(?P<split>[a-z0-9]+?)_?images\.txt", re.IGNORECASE)


def _find_captions(path: Path) -> Path:
    if path.is_file():
        return path
    names = [file for file in sorted(path.iterdir()) if file.name.lower().endswith("token.txt")]
    found = [file for file in names if not re.search(r"^\.|\.lemma\.", file.name)]
    if len(found) != 1:
        raise MmcapError(
            f"{path} should hold one caption file such as Flickr8k.token.txt, and holds "
            f"{some(file.name for file in found) or 'none'}. Name the file itself."
        )
    return found[0]


def _read_captions(path: Path) -> dict[str, list[str]]:
    captions: dict[str, list[str]] = {}
    for number, line in enumerate(read_lines(path), 1):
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
    return captions


def _find_splits(folder: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if not file.name.startswith(".") and (match := _SPLIT_LIST.fullmatch(file.name)):
            split = {"dev": "val"}.get(match["split"].lower(), match["split"].lower())
            if splits.setdefault(split, file) != file:
                raise MmcapError(f"{splits[split]} and {file} both list {split}. Keep one.")
    if not splits:
        raise MmcapError(
            f"{folder} has no split lists. Put Flickr_8k.trainImages.txt, "
            "Flickr_8k.devImages.txt and Flickr_8k.testImages.txt beside the captions."
        )
    return splits


def read(path: Path, options: ReadOptions) -> list[Record]:
    file = _find_captions(path)
    captions = _read_captions(file)
    records = []
    for split, listing in _find_splits(file.parent).items():
        if not (images := read_names(listing)):
            raise MmcapError(f"{listing} is empty. List that split's images, or remove the file.")
        if missing := [image for image in images if image not in captions]:
            raise MmcapError(
                f"{listing} lists images that have no caption in {file.name}: {some(missing)}. "
                "Add their captions, or take them off the list."
            )
        records += [Record(name, split, {options.lang or "en": captions[name]}) for name in images]
    if unlisted := len(captions.keys() - {record.id for record in records}):
        note(f"left out {unlisted:,} captioned images that are in no split list")
    return records
