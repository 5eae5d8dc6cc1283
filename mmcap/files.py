"""Reading users' text files, and writing outputs whole or not at all."""

import gzip
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from charset_normalizer import from_bytes

from mmcap.errors import MmcapError

PathLike = str | os.PathLike[str]


def read_text(path: Path) -> str:
    """Decode a file, or a `.gz` of one, saved as UTF-8, UTF-16 or Windows-1252."""
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise MmcapError(
            f"cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from error
    # Left to choose among all encodings, the library misreads short Windows-1252 files.
    match = from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if match is None:
        raise MmcapError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)


def read_lines(path: Path) -> list[str]:
    """Every line, stripped. Unlike `str.splitlines`, this lets a caption hold U+2028."""
    text = read_text(path)
    lines = re.split(r"\r*\n", text) if "\n" in text else text.split("\r")
    return [line.strip() for line in (lines if lines[-1] else lines[:-1])]


def read_names(path: Path) -> list[str]:
    """A list of names, one a line, where empty lines mean nothing."""
    return [line for line in read_lines(path) if line]


def read_aligned(path: Path, count: int, counted_by: str) -> list[str]:
    """Read a file whose line n belongs to image n. Only at its end can empty lines be spare."""
    lines = read_lines(path)
    if len(lines) > count and not any(lines[count:]):
        lines = lines[:count]
    if len(lines) != count:
        raise MmcapError(
            f"{path} has {len(lines):,} lines but {counted_by} has {count:,} images. "
            "It needs one line an image, in the same order."
        )
    return lines


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise MmcapError(f"{path} is not valid JSON: {error}.") from error


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read the JSON file that marks one of our stored formats."""
    content = read_json(path) if path.is_file() else None
    if not isinstance(content, dict) or content.get("format") != f"mmcap {kind}":
        raise MmcapError(f"{path.parent} is not an mmcap {kind}: it has no valid {path.name}.")
    if content.get("version") != version:
        raise MmcapError(
            f"{path} has format version {content.get('version')}, and this release reads "
            f"version {version}. Upgrade mmcap."
        )
    return content


def write_versioned(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    write_json(path, {"format": f"mmcap {kind}", "version": version, **content})


def is_vacant(path: Path) -> bool:
    """Whether writing here would lose nothing."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse an output file that is in the way, before any work is done."""
    if path.is_dir():
        raise MmcapError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not overwrite:
        raise MmcapError(f"{path} exists. Choose another name, or pass --overwrite.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which replaces `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        new = Path(scratch, "new")
        yield new
        if path.is_dir() and is_vacant(path) and path == Path.cwd():
            # Replacing the folder that the user stands in would strand their shell.
            shutil.copytree(new, path, dirs_exist_ok=True)
            return
        if path.is_dir():
            path.rename(Path(scratch, "old"))
        new.replace(path)


def write_text(path: Path, text: str) -> None:
    with staged(path) as new:
        new.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, ensure_ascii=False, indent=1) + "\n")
