"""Finding photographs, and decoding them as an image viewer shows them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from mmcap.io import limits
from mmcap.io.console import note
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import files_below

# Pillow has no decoder of its own for these. Some would start another program, such as Ghostscript.
_NOT_DECODED = ("EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
_EXTENSION = r"\.(?i:jpe?g|jfif|jp2|png|gif|bmp|webp|tiff?|hei[cf]|hif|avif)"


@dataclass(frozen=True)
class Embedded:
    """A photograph from inside a tar or Parquet file."""

    where: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.where


Photo = Path | Embedded | Image.Image


def is_photo(path: Path) -> bool:
    """Whether a file holds an image. One that is named as a photograph counts even if damaged."""
    if re.fullmatch(_EXTENSION, path.suffix):
        return True
    with suppress(Exception):  # Pillow's decoders raise all kinds
        if path.is_file():
            with path.open("rb") as file:
                return _read_header(file) is not None
    return False


def note_skipped(folder: Path, others: Iterable[Path]) -> None:
    if names := [path.relative_to(folder).as_posix() for path in others]:
        note(f"skipped {len(names):,} of the files in {folder}, as no images: {some(names, 3)}")


def photo_names(folder: Path) -> list[str]:
    """The photographs in a folder and its subfolders, in order of name, without hidden ones."""
    if not folder.is_dir():
        raise MmcapError(f"{folder} is not a folder. Name the one with the photographs.")
    found, others = [], []
    for path in files_below(folder):
        if is_photo(path):
            found.append(str(path))
        else:
            others.append(path)
    if not found:
        raise MmcapError(f"{folder} holds no photographs.")
    note_skipped(folder, others)
    return found


def photos_in(folder: Path) -> list[Path]:
    return list(map(Path, photo_names(folder)))


def _read_header(file: IO[bytes]) -> ImageFile.ImageFile | None:
    """Open the file with the decoder that recognises it, without decoding its pixels.

    `Image.open` would warn of photographs within our own limit, and would need HEIC to be
    registered. Both could only be changed for the whole process.
    """
    prefix = file.read(32)
    Image.init()
    decoders = [found for name, found in Image.OPEN.items() if name not in _NOT_DECODED]
    for decoder, accepts in sorted(decoders, key=lambda x: x[1] is None):  # signatures come first
        if accepts is None or accepts(prefix) is True:
            file.seek(0)
            with suppress(SyntaxError):  # by which a decoder says that the format is not its own
                return decoder(file, "")
    import pi_heif

    file.seek(0)
    return pi_heif.HeifImageFile(file) if pi_heif.is_supported(prefix) else None


@contextmanager
def _opened(photo: Path | Embedded) -> Iterator[ImageFile.ImageFile]:
    too_large = f"{photo} has more than the limit of {limits.PHOTO:,} pixels. Scale it down."
    if isinstance(photo, Path) and not photo.is_file():
        raise MmcapError(f"{photo} does not exist, or is no ordinary file.")
    try:
        with photo.open("rb") if isinstance(photo, Path) else BytesIO(photo.content) as file:
            if (image := _read_header(file)) is None:
                raise MmcapError(f"{photo} is damaged, or is no image that Pillow can decode.")
            if image.width * image.height > limits.PHOTO:
                raise MmcapError(too_large)
            yield image
    except MmcapError:
        raise
    except Image.DecompressionBombError as error:
        raise MmcapError(too_large) from error
    except PermissionError as error:
        raise MmcapError(f"cannot read {photo}: {error.strerror}.") from error
    except Exception as error:  # Pillow's decoders raise all kinds
        raise MmcapError(f"{photo} is damaged ({error}).") from error


def _has_16_bit_colour(image: Image.Image) -> bool:
    """Pillow keeps only the upper 8 bits. Its decoder's arguments show that there were more."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    return any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _white(values: np.ndarray, least_bits: int) -> int:
    """White at the least even depth that holds the values. Scans keep 10, 12 or 14 bits in 16."""
    bits = max(least_bits, int(values.max()).bit_length())
    return int(2 ** (bits + bits % 2) - 1)


def _bytes(values: np.ndarray, white: float) -> np.ndarray:
    return (values.astype(np.float32) * (255 / white)).clip(0, 255).round().astype(np.uint8)


def _rgb(image: Image.Image) -> Image.Image:
    """The image upright, in 8-bit RGB, and on white where it is transparent."""
    has_16_bit_colour = _has_16_bit_colour(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep greys to white
        grey = np.asarray(image)
        white = (grey.max() or 1) if image.mode == "F" else _white(grey, 8)
        image = Image.fromarray(_bytes(grey, white))
    elif has_16_bit_colour:
        values = np.array(image)
        values[..., :3] = _bytes(values[..., :3], _white(values[..., :3], 2))
        image = Image.fromarray(values)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load(photo: Photo, least: int) -> Image.Image:
    """The photograph in RGB. A large one may be decoded smaller, but with no side under `least`."""
    if isinstance(photo, Image.Image):
        return _rgb(photo)
    with _opened(photo) as image:
        image.draft(None, (least, least))
        return _rgb(image)


def upright_size(photo: Path | Embedded) -> tuple[int, int]:
    """The width and height after EXIF rotation."""
    with _opened(photo) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size
