"""A folder of photographs, each with its captions in a text file of the same name."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mmcap.base import limits
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import decode_all, read_bytes
from mmcap.ingest.readers.cells import captions_in
from mmcap.ingest.readers.finding import check_folder, files_below, relative_name
from mmcap.ingest.readers.rows import Row, corpus_of, with_folder_splits
from mmcap.ingest.records import IMAGE_EXTENSION, Corpus, ReadOptions

_SUFFIXES = (".txt", ".caption")


def _is_image(file: Path) -> bool:
    return bool(re.fullmatch(IMAGE_EXTENSION, file.suffix))


def pair_up(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """The images that have text files, such as `dog.txt` or `dog.jpg.txt` for `dog.jpg`."""
    texts: dict[tuple[Path, str], list[Path]] = {}
    for file in files:
        if file.suffix.lower() in _SUFFIXES:
            texts.setdefault((file.parent, file.stem), []).append(file)
    pairs = {}
    for image in filter(_is_image, files):
        own = [x for name in (image.name, image.stem) for x in texts.get((image.parent, name), ())]
        if own:
            pairs[image] = own
    return pairs


def captions_of(
    contents: Iterable[tuple[object, bytes]], encoding: str | None
) -> dict[object, list[str]]:
    """Decode small text files, given as (origin, bytes) pairs. Each line is a caption."""
    raw = dict(contents)
    captions, with_several = {}, []
    for origin, text in zip(raw, decode_all(raw.items(), encoding), strict=True):
        lines = [line for line in re.split("[\r\n]+", text) if line.strip()] or [""]
        captions[origin] = [one for line in lines for one in captions_in(line, str(origin))]
        if len(lines) > 1:
            with_several.append(origin)
    if with_several:
        warn(
            f"read each line of {some(with_several, 3)} as a caption of its own. If the lines "
            "are one caption, join them."
        )
    return captions


def read(path: Path, options: ReadOptions) -> Corpus:
    check_folder(path, "the photographs and their .txt files")
    files = list(files_below(path))
    if not (pairs := pair_up(files)):
        raise MmcapError(f"no photograph in {path} has a .txt file of the same name beside it.")
    for image, own in pairs.items():
        if len(own) > 1:
            raise MmcapError(f"{image} has captions in {some(x.name for x in own)}. Keep one file.")
    texts = dict.fromkeys(own[0] for own in pairs.values())
    contents = ((file, read_bytes(file, limits.IMAGE_TEXT)) for file in texts)
    captions = captions_of(contents, options.encoding)
    if spare := [file for file in files if file.suffix.lower() in _SUFFIXES and file not in texts]:
        warn(f"did not read {some(spare, 3)}: no photograph has the same name")
    rows = []
    for image in filter(_is_image, files):
        name = relative_name(image, path)
        own_captions = captions[pairs[image][0]] if image in pairs else []
        rows.append(Row(str(path), name, own_captions))
    return corpus_of(with_folder_splits(rows, path), options, ordered=False)
