"""Finding a format's files in the folder that the user names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mmcap.base.errors import MmcapError, some
from mmcap.base.files import listing
from mmcap.data.names import split_name

_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}\b.*")  # as Hugging Face names them
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|restval|val(?:id(?:ation)?)?|dev|eval|test(?:ing)?)(?![a-z])"
)


def named(folder: Path, pattern: str) -> list[Path]:
    """The entries of a folder whose names fit the pattern, in any letter case."""
    return [path for path in listing(folder) if re.fullmatch(pattern, path.name, re.IGNORECASE)]


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files in a folder and its subfolders, in order of name, without hidden ones."""
    above |= {folder.resolve()}
    # The names are sorted before they become paths, which take five times the memory.
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):  # noqa: PTH208
        if not (path := folder / name).is_dir():
            yield path
        elif path.resolve() not in above:  # a link can lead back up
            yield from files_below(path, above)


def relative_name(file: Path, root: Path) -> str:
    """The path of a file within `root`, or its name if it is `root` itself."""
    return file.name if file == root else file.relative_to(root).as_posix()


def split_in(path: str) -> str | None:
    """The split that a relative path names, as in `val/a.jpg` or `test-00000-of-00002.parquet`."""
    parts = path.lower().split("/")
    for part in parts:
        if shard := _SHARD_NAME.fullmatch(part):
            return split_name(shard[1])
    for part in parts:
        if len(splits := set(map(split_name, _SPLIT_WORD.findall(part)))) == 1:
            return splits.pop()
    return None


def one_file(path: Path, pattern: str, example: str) -> Path:
    """The file itself, or the folder's only file of that pattern."""
    found = named(path, pattern) if path.is_dir() else [path]
    if len(found) != 1:
        raise MmcapError(
            f"{path} should hold one caption file such as {example}, and holds "
            f"{some(file.name for file in found) or 'none'}. Name the file itself."
        )
    return found[0]


def check_folder(path: Path, holding: str) -> None:
    if not path.is_dir():
        raise MmcapError(f"{path} is not a folder. Name the one that holds {holding}.")
