"""Reading text files, and writing outputs whole or not at all."""

import codecs
import errno
import gzip
import json
import math
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from charset_normalizer import from_bytes
from charset_normalizer.constant import IANA_SUPPORTED
from charset_normalizer.utils import iana_name
from filelock import FileLock, Timeout
from pydantic_core import from_json

from mmcap.base import limits
from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some

PathLike = str | os.PathLike[str]
# The name, inode, size and modification time of everything at a path.
Snapshot = frozenset[tuple[str, int, int, int]]

NOTHING: Snapshot = frozenset()

_BLOCK = 1 << 22  # a block without a line break holds more than limits.LINE in any encoding
_ENCODING_ADVICE = "Name its encoding with --encoding, or save it as UTF-8."
_DISK_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


def _too_long(path: Path) -> MmcapError:
    return MmcapError(
        f"{path} has a line over the limit of {limits.LINE:,} characters. Is it the right file?"
    )


def read_bytes(path: Path, most: int = limits.TEXT_FILE, has_lines: bool = False) -> bytes:
    """Read a file or a `.gz` in blocks, so that one past a limit is refused early."""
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


def encoding_name(encoding: str) -> str:
    """The decoding library's name for an encoding, such as cp1250 for Windows-1250."""
    with suppress(LookupError, ValueError):
        name = iana_name(codecs.lookup(encoding).name.removesuffix("-sig"), strict=False)
        b" ".decode(name, "ignore")  # this refuses codecs that are not for text, such as base64
        if name.startswith(("iso2022", "hz", "utf_7")):
            raise MmcapError(f"{encoding} cannot be told from UTF-8. Convert the file to UTF-8.")
        if name in IANA_SUPPORTED:
            return name
    raise MmcapError(f"unknown encoding {encoding!r}. Use a name such as cp1250, gbk or shift_jis.")


def decode(
    raw: bytes, origin: object, encoding: str | None, advice: str = _ENCODING_ADVICE
) -> tuple[str, str]:
    """Decode Unicode, or text in `encoding` (by default Windows-1252). Return the one used too.

    Unicode is always a candidate, because one command often reads files from several sources.
    """
    legacy = encoding_name(encoding or "cp1252")
    # Left to choose among all encodings, the library misreads short files. Without a threshold
    # it reports each candidate that can decode the bytes, however odd the text looks.
    matches = from_bytes(
        raw,
        cp_isolation=["utf_8", "utf_16", legacy],
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    match = min(matches, key=lambda match: not match.encoding.startswith("utf"), default=None)
    # Windows-1252 is only a guess, so it is refused if the library finds the result garbled.
    if match is None or (not encoding and match.encoding == legacy and match.chaos >= 1):
        tried = some(dict.fromkeys(["utf_8", "utf_16", legacy]))
        raise MmcapError(f"{origin} is not text in any of {tried}. {advice}")
    return str(match), match.encoding


def decode_all(
    contents: Iterable[tuple[object, bytes]], encoding: str | None, advice: str = _ENCODING_ADVICE
) -> list[str]:
    """Decode (origin, bytes) pairs, with one message for all of those that are not Unicode."""
    texts, not_unicode = [], []
    for origin, raw in contents:
        text, used = decode(raw, origin, encoding, advice)
        texts.append(text)
        if not used.startswith("utf"):
            not_unicode.append(origin)
    if not_unicode and encoding:
        note(f"read {some(not_unicode, 3)} as {encoding}")
    elif not_unicode:
        warn(
            f"read {some(not_unicode, 3)} as cp1252 (Western European), since the text is not "
            f"Unicode. Letters outside ASCII may be wrong. {advice}"
        )
    return texts


def read_text(path: Path, encoding: str | None = None, *, has_lines: bool = False) -> str:
    """Read a user's text file, or a `.gz` of one. `encoding` is the value of `--encoding`."""
    return decode_all([(path, read_bytes(path, has_lines=has_lines))], encoding)[0]


def read_utf8(path: Path, most: int = limits.TEXT_FILE) -> str:
    """Read a file that mmcap wrote. Anything but UTF-8 means that it is damaged."""
    try:
        return read_bytes(path, most).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MmcapError(
            f"{path} is damaged: byte {error.start:,} is not UTF-8. Restore it from a copy."
        ) from error


def split_lines(text: str, path: Path) -> list[str]:
    """Every line, without its end. Unlike `str.splitlines`, this lets a caption hold U+2028."""
    lines = text.split("\n" if "\n" in text else "\r")
    if max(map(len, lines)) > limits.LINE:
        raise _too_long(path)
    if not lines[-1]:
        lines.pop()
    return [line.rstrip("\r") for line in lines]


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Every line, without the white space around it."""
    return [line.strip() for line in split_lines(read_text(path, encoding, has_lines=True), path)]


def read_names(path: Path, encoding: str | None = None) -> list[str]:
    """Read one name from each line, and skip empty lines."""
    return [line for line in read_lines(path, encoding) if line]


def check_aligned(lines: Sequence[str], path: object, count: int, counted_by: str) -> list[str]:
    """Check that there is one line for each image. Spare empty lines at the end are dropped."""
    if len(lines) > count and not any(lines[count:]):
        lines = lines[:count]
    if len(lines) != count:
        raise MmcapError(
            f"{path} has {len(lines):,} lines but {counted_by} has {count:,} images. "
            "It needs one line for each image, in the same order."
        )
    for number, line in enumerate(lines, 1):
        limits.check_caption(line, f"{path}, line {number}")
    return list(lines)


def read_aligned(path: Path, count: int, counted_by: str, encoding: str | None = None) -> list[str]:
    """Read a file whose line n belongs to image n."""
    return check_aligned(read_lines(path, encoding), path, count, counted_by)


def parse_json(text: str, origin: object) -> Any:
    """Parse JSON. Nesting past 200 levels and escapes of lone surrogates are refused."""
    try:
        return from_json(text)
    except ValueError as error:
        raise MmcapError(f"{origin} is not valid JSON: {error}.") from error


def read_json(path: Path, encoding: str | None = None) -> Any:
    """Read a user's JSON file."""
    return parse_json(read_text(path, encoding), path)


def read_utf8_json(path: Path) -> Any:
    """Read a JSON file that mmcap wrote."""
    return parse_json(read_utf8(path), path)


def suffix_of(path: Path) -> str:
    """The extension in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def listing(folder: Path) -> list[Path]:
    """The entries of a folder in order of name, without hidden ones."""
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


def snapshot(path: Path) -> Snapshot:
    """Record what is at a path now. A missing path and an empty folder both give NOTHING."""
    entries = set()
    for entry in path.rglob("*") if path.is_dir() else [path.resolve()]:
        with suppress(FileNotFoundError, NotADirectoryError):
            name = entry.relative_to(path).as_posix() if path.is_dir() else ""
            status = entry.lstat()
            entries.add((name, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(entries)


def check_output(path: Path, overwrite: bool) -> Snapshot:
    """Refuse an output file that is in the way, before any work is done.

    Returns what the command may replace. Pass that as `replacing` when the file is written.
    """
    if path.is_dir():
        raise MmcapError(f"{path} is a folder. Name a file to write.")
    before = snapshot(path)
    if before and not overwrite:
        raise MmcapError(f"{path} exists. Choose another name, or pass --overwrite.")
    return before


def _move_if_vacant(new: Path, path: Path) -> bool:
    """Move a file or folder to `path`, unless something is there. Only one of two movers wins."""
    try:
        if new.is_dir():
            if path == Path.cwd() and is_vacant(path):
                # Replacing the folder that the user stands in would strand their shell.
                shutil.copytree(new, path, dirs_exist_ok=True)
                return True
            with suppress(FileNotFoundError):
                path.rmdir()  # this fails unless the folder is empty, and so does the renaming
            new.replace(path)
            return True
        try:
            os.link(new, path)
        except OSError:  # either the name is taken, or the file system has no hard links
            path.touch(exist_ok=False)
            new.replace(path)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            return False
        raise
    return True


def _replace(new: Path, path: Path, replacing: Snapshot) -> bool:
    """Move `new` to `path`, if that holds nothing or just what may be replaced."""
    if not replacing or snapshot(path) != replacing:
        return _move_if_vacant(new, path)
    old = new.with_name("old")
    try:
        path.rename(old)
        # Look again, since another command may have finished just before the renaming.
        return snapshot(old) == replacing and _move_if_vacant(new, path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)


def _keep_beside(new: Path, path: Path) -> str:
    """Move finished work to a free name beside its own, such as out-2.json, and return that."""
    suffix = "" if new.is_dir() else path.suffix
    names = (f"{path.name.removesuffix(suffix)}-{number}{suffix}" for number in count(2))
    return next(name for name in names if _move_if_vacant(new, path.with_name(name)))


@contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`. Errors that mention it are made to name `path`."""
    parent = path.resolve().parent
    try:
        with suppress(FileExistsError):  # if a file is in the way, the next line says so
            parent.mkdir(parents=True, exist_ok=True)
        temporary = TemporaryDirectory(prefix=f".{path.name[:40]}.", dir=parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error

    def renamed(text: object) -> str:
        text = str(text).replace(str(Path(temporary.name, "new")), str(path))
        return text.replace(temporary.name, str(path))

    with temporary as scratch:
        try:
            yield Path(scratch, "new")
        except MmcapError as error:
            error.args = (renamed(error),)
            raise
        except OSError as error:
            if error.filename is not None and scratch in str(error.filename):
                raise OSError(error.errno, error.strerror, renamed(error.filename)) from error
            if error.filename is None and error.errno in _DISK_FULL:
                error.filename = str(path)
            raise


@contextmanager
def staged(path: Path, *, replacing: Snapshot | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which moves to `path` if the block succeeds.

    `replacing` is all that may be deleted at `path`: NOTHING, or what `check_output` or `snapshot`
    found when the command began. If anything else is there by now, it stays, the new output is
    kept beside it, and an MmcapError names both.

    Leave out `replacing` only for files that mmcap keeps up to date in its own folders. Any file is
    then replaced, and a folder only if it is as it was when the block began.
    """
    target = path.resolve()
    allowed = snapshot(target) if replacing is None else replacing
    with _scratch_for(path) as new:
        yield new
        if replacing is None and not new.is_dir():
            new.replace(target)
        elif not _replace(new, target, allowed):
            name = _keep_beside(new, target)
            kept = path.with_name(name) if path.name == target.name else target.with_name(name)
            raise MmcapError(
                f"{path} changed while this command ran, so it was left as it is. "
                f"This command's finished output is in {kept}."
            )


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Keep other writers out of a folder. The system drops the lock if the process dies."""
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise MmcapError(refusal) from error
    with held:
        yield


def write_text(path: Path, text: str, replacing: Snapshot | None = None) -> None:
    """Write UTF-8, whole or not at all. `staged` explains `replacing`."""
    with staged(path, replacing=replacing) as new:
        new.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Any, replacing: Snapshot | None = None) -> None:
    write_text(path, json.dumps(content, ensure_ascii=False, indent=1) + "\n", replacing)
