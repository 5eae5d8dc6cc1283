"""Reading users' text files, and writing outputs whole or not at all."""

import gzip
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from charset_normalizer import from_bytes
from filelock import FileLock, Timeout
from pydantic_core import from_json

from mmcap.base import limits
from mmcap.base.errors import MmcapError

PathLike = str | os.PathLike[str]

_BLOCK = 1 << 22  # a block without a line break holds more than limits.LINE in any encoding


def _too_long(path: Path) -> MmcapError:
    return MmcapError(
        f"{path} has a line over the limit of {limits.LINE:,} characters. Is it the right file?"
    )


def _read_bytes(path: Path, most: int, has_lines: bool) -> bytes:
    """The content of a file or a `.gz`, looked over a block at a time before it is kept."""
    packed = path.suffix.lower() == ".gz"
    most = min(most, limits.UNPACKED_FILE) if packed else most
    blocks: list[bytes] = []
    try:
        size = 0 if packed else path.stat().st_size
        with gzip.open(path) if packed else path.open("rb") as file:
            while size <= most and (block := file.read(_BLOCK)):
                if has_lines and len(block) == _BLOCK and b"\n" not in block and b"\r" not in block:
                    raise _too_long(path)
                blocks.append(block)
                size = max(size, sum(map(len, blocks)))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise MmcapError(
            f"cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from error
    if size > most:
        raise MmcapError(f"{path} holds more than the limit of {most:,} bytes of text.")
    return b"".join(blocks)


def read_text(path: Path, *, most: int = limits.TEXT_FILE, has_lines: bool = False) -> str:
    """Decode a file, or a `.gz` of one, saved as UTF-8, UTF-16 or Windows-1252."""
    raw = _read_bytes(path, most, has_lines)
    # Left to choose among all encodings, the library misreads short Windows-1252 files.
    match = from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if match is None:
        raise MmcapError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)


def read_raw_lines(path: Path) -> list[str]:
    """Every line, without its end. Unlike `str.splitlines`, this lets a caption hold U+2028."""
    text = read_text(path, has_lines=True)
    lines = text.split("\n" if "\n" in text else "\r")
    if max(map(len, lines)) > limits.LINE:
        raise _too_long(path)
    return [line.rstrip("\r") for line in (lines if lines[-1] else lines[:-1])]


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_raw_lines(path)]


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
    for number, line in enumerate(lines, 1):
        limits.check_caption(line, f"{path}, line {number}")
    return lines


def parse_json(text: str, origin: object) -> Any:
    """The parser refuses nesting past 200 levels, and escapes that are no character."""
    try:
        return from_json(text)
    except ValueError as error:
        raise MmcapError(f"{origin} is not valid JSON: {error}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def suffix_of(path: Path) -> str:
    """The extension in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def listing(folder: Path) -> list[Path]:
    """What a folder holds, in order, less the hidden files that systems leave there."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def as_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    """One path or several, as a list."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def shipped_folder(name: str) -> Path:
    """A wheel carries the configs and checkpoints inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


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
        old = Path(scratch, "old")
        try:
            if path.is_dir():
                path.rename(old)
            new.replace(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Keep other writers out of a folder. The system drops the lock if the process dies."""
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise MmcapError(refusal) from error
    with held:
        yield


def write_text(path: Path, text: str) -> None:
    with staged(path) as new:
        new.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, ensure_ascii=False, indent=1) + "\n")
