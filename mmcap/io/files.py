"""Finding files, and reading their text."""

import gzip
import os
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from mmcap.io import limits
from mmcap.io.errors import MmcapError

PathLike = str | os.PathLike[str]

_BLOCK = 1 << 22  # a block without a line break holds more than limits.LINE in any encoding
_ADVICE = "Name its encoding with --encoding. Excel on Western Windows writes cp1252."


def _too_long(path: Path) -> MmcapError:
    return MmcapError(
        f"{path} has a line over the limit of {limits.LINE:,} characters. Is it the right file?"
    )


def _open(path: Path) -> IO[bytes]:
    """Open a file for reading. A plain `open` waits for ever on a pipe that has no writer."""
    if not path.is_fifo():
        return path.open("rb")
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")
    os.set_blocking(file.fileno(), True)
    if not file.peek(1):
        file.close()
        raise MmcapError(f"{path} is a pipe, and nothing writes to it. Name a file.")
    return file


def read_bytes(path: Path, most: int = limits.TEXT_FILE, has_lines: bool = False) -> bytes:
    """Read a file or a `.gz` in blocks, so that one past a limit is refused early."""
    packed = path.suffix.lower() == ".gz"
    most = min(most, limits.UNPACKED_FILE) if packed else most
    blocks: list[bytes] = []
    try:
        size = 0 if packed else path.stat().st_size
        with _open(path) as stored:
            file = gzip.open(stored) if packed else stored  # noqa: SIM115
            while size <= most and (block := file.read(_BLOCK)):
                if has_lines and len(block) == _BLOCK and b"\n" not in block and b"\r" not in block:
                    raise _too_long(path)
                blocks.append(block)
                size = max(size, sum(map(len, blocks)))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise MmcapError(f"cannot read {path}: {cause}.") from error
    if size > most:
        raise MmcapError(f"{path} holds more than the limit of {most:,} bytes of text.")
    return b"".join(blocks)


def decode(raw: bytes, origin: object, encoding: str | None = None, advice: str = _ADVICE) -> str:
    """Decode UTF-8, or UTF-16 with a byte-order mark. `encoding` is for a file that is neither."""
    unicode = "utf-16" if raw.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
    for codec in filter(None, (unicode, encoding)):
        try:
            text = raw.decode(codec)
        except UnicodeError:
            continue
        except LookupError as error:
            raise MmcapError(f"unknown encoding {codec!r}. Use a name such as cp1250.") from error
        if "\0" not in text and "\x1b$" not in text:  # UTF-16 and ISO-2022 can pass for UTF-8
            return text
    raise MmcapError(f"{origin} is not {encoding or 'UTF-8'} text. {advice}")


def read_text(path: Path, encoding: str | None = None, *, has_lines: bool = False) -> str:
    """Read a user's text file, or a `.gz` of one. `encoding` is the value of `--encoding`."""
    return decode(read_bytes(path, has_lines=has_lines), path, encoding)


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
    """The entries of a folder in order of name, without hidden ones and pipes."""
    return sorted(x for x in folder.iterdir() if not x.name.startswith(".") and not x.is_fifo())


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files in and below a folder, in order of name, without hidden ones and pipes."""
    above |= {folder.resolve()}
    # The names are sorted before they become paths, which take five times the memory.
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):  # noqa: PTH208
        if (path := folder / name).is_dir():
            if path.resolve() not in above:  # a link can lead back up
                yield from files_below(path, above)
        elif not path.is_fifo():
            yield path


def as_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    """One path or several, as a list."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def shipped_folder(name: str) -> Path:
    """A wheel carries the configs and checkpoints inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


# All that mmcap reads or writes in a stored folder. A run in `source` is checked as it is opened.
_OWN = {
    "data set": "manifest.json captions.jsonl image.npy sentence.npy object_*.npy",
    "run": "run.json config.yaml vocabulary.json subwords.model training_images.npy metrics.jsonl "
    "weights.safetensors checkpoints checkpoints/[0-9]* source cache cache/* .lock "
    "tensorboard tensorboard/* rehearsal.json",
}


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read the JSON file that marks one of our stored formats, of this version or an earlier."""
    content = read_utf8_json(path) if path.is_file() else None
    if not isinstance(content, dict) or content.get("format") != f"mmcap {kind}":
        raise MmcapError(f"{path.parent} is not an mmcap {kind}: it has no valid {path.name}.")
    if content.get("version") not in range(1, version + 1):
        raise MmcapError(
            f"{path} has format version {content.get('version')!r:.20}, and this release reads "
            f"up to version {version}. Upgrade mmcap."
        )
    return content


def open_folder(marker: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a folder's JSON file.

    The folder may be untrusted, so mmcap's own files must not be links or devices. Other files,
    such as a logger's `wandb/latest-run`, are never opened and may be anything.
    """
    if marker.is_symlink() or marker.exists():
        for path in marker.parent.rglob("*"):
            name = path.relative_to(marker.parent).as_posix()
            if not any(fnmatch(name, pattern) for pattern in _OWN[kind].split()):
                continue
            if path.is_symlink() or (path.exists() and not (path.is_file() or path.is_dir())):
                raise MmcapError(
                    f"{path} is a link or a special file, in place of the {kind}'s own file. "
                    "If you trust it, put a copy of what it points to in its place."
                )
    return read_versioned(marker, kind, version)
