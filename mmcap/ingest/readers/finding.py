"""Finding a format's files in the folder that the user names."""

import re
from pathlib import Path

from mmcap.base.errors import MmcapError, some
from mmcap.base.files import listing


def named(folder: Path, pattern: str) -> list[Path]:
    """What the folder holds under a name that fits the pattern, in any letter case."""
    return [path for path in listing(folder) if re.fullmatch(pattern, path.name, re.IGNORECASE)]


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
