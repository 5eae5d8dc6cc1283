"""Finding files, and reading their text."""

import codecs
import gzip
import math
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from charset_normalizer.constant import IANA_SUPPORTED
from charset_normalizer.utils import iana_name
from pydantic_core import from_json

from mmcap.base import limits
from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some

PathLike = str | os.PathLike[str]

_BLOCK = 1 << 22  # a block without a line break holds more than limits.LINE in any encoding
_ENCODING_ADVICE = "Name its encoding with --encoding, or save it as UTF-8."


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
