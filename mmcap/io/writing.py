"""Writing outputs whole or not at all, without losing what is already there."""

import csv
import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import StringIO
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from filelock import FileLock, Timeout

from mmcap.io.errors import MmcapError

# The name, inode, size and modification time of everything at a path.
Snapshot = frozenset[tuple[str, int, int, int]]

NOTHING: Snapshot = frozenset()

_DISK_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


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


def check_output(path: Path, overwrite: bool, inputs: Iterable[object] = ()) -> Snapshot:
    """Refuse an output file that is in the way, before any work is done.

    Not even `overwrite` replaces one of the command's `inputs`, of which only the paths count.
    Returns what the command may replace. Pass that as `replacing` when the file is written.
    """
    if path.is_dir():
        raise MmcapError(f"{path} is a folder. Name a file to write.")
    before = snapshot(path)
    for given in inputs:
        is_file = isinstance(given, str | os.PathLike) and os.path.lexists(given)
        if before and is_file and path.samefile(cast(str, given)):
            raise MmcapError(f"writing {path} would change the input {given}. Write elsewhere.")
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


def write_versioned(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    write_json(path, {"format": f"mmcap {kind}", "version": version, **content})


def _no_formula(value: Any) -> Any:
    """A spreadsheet takes a leading apostrophe to mean text."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-+=@]|[\t\r]", value) else value


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text, columns = StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    lines: list[list[Any]] = [columns, *([row.get(key) for key in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_no_formula, line) for line in lines)
    return text.getvalue()
