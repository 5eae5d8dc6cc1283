"""Finding photographs, and decoding them as an image viewer shows them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from mmcap.base import limits
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.ingest.readers.finding import files_below
from mmcap.ingest.records import IMAGE_EXTENSION, Record

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # others can start programs
FORMATS = ", ".join([*_PILLOW_FORMATS, "HEIC"])
_NEARLY_BLACK = 64  # of 255; values of 14 bits or fewer in a 16-bit file go no higher


@dataclass(frozen=True)
class Embedded:
    """A photograph from inside a tar or Parquet file."""

    where: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.where


Photo = Path | Embedded | Image.Image


def is_photo(path: Path) -> bool:
    return bool(re.fullmatch(IMAGE_EXTENSION, path.suffix))


def photo_names(folder: Path) -> list[str]:
    """The photographs in a folder and its subfolders, in order of name, without hidden ones."""
    if not folder.is_dir():
        raise MmcapError(f"{folder} is not a folder. Name the one with the photographs.")
    if not (found := [str(path) for path in files_below(folder) if is_photo(path)]):
        raise MmcapError(f"{folder} holds no photographs ({FORMATS}).")
    return found


def photos_in(folder: Path) -> list[Path]:
    return list(map(Path, photo_names(folder)))


def record_named(name: str) -> Record:
    """A photograph is known by its name, or as in COCO by the number that ends the name."""
    number = re.search(r"\d+$", PurePosixPath(name).stem)
    return Record(name, None, {}, number[0] if number else None)


def as_record(path: Path, folder: Path) -> Record:
    return record_named(path.relative_to(folder).as_posix())


def _read_header(file: IO[bytes]) -> ImageFile.ImageFile | None:
    """Open the file with the decoder that recognises it, without decoding its pixels.

    `Image.open` would warn of photographs within our own limit, and would need HEIC to be
    registered. Both could only be changed for the whole process.
    """
    prefix = file.read(32)
    file.seek(0)
    Image.init()
    for name in _PILLOW_FORMATS:
        if name in Image.OPEN:
            decoder, accepts = Image.OPEN[name]
            if accepts is not None and accepts(prefix) is True:
                try:
                    return decoder(file, "")
                except SyntaxError:
                    if name != "AVIF":  # which shares some signatures with HEIC
                        raise
                    file.seek(0)
    import pillow_heif

    return pillow_heif.HeifImageFile(file) if pillow_heif.is_supported(prefix) else None


@contextmanager
def _opened(photo: Path | Embedded) -> Iterator[ImageFile.ImageFile]:
    too_large = f"{photo} has more than the limit of {limits.PHOTO:,} pixels. Scale it down."
    if isinstance(photo, Path) and not photo.is_file():
        raise MmcapError(f"{photo} does not exist, or is no ordinary file.")
    try:
        with photo.open("rb") if isinstance(photo, Path) else BytesIO(photo.content) as file:
            if (image := _read_header(file)) is None:
                raise MmcapError(f"{photo} is damaged, or is none of {FORMATS}.")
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


def _has_16_bits(image: Image.Image) -> bool:
    """Pillow reports 16-bit colour as plain RGB. Only its decoder's arguments show the depth."""
    if image.mode.startswith("I;16"):
        return True
    tiles = getattr(image, "tile", ())
    return image.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in tiles)


def _rgb(image: Image.Image, origin: object) -> Image.Image:
    """The image upright, in 8-bit RGB, and on white where it is transparent."""
    has_16_bits = _has_16_bits(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep greys to white
        values = np.asarray(image, np.float32)
        full = 65535 if image.mode.startswith("I;16") else values.max() or 1
        image = Image.fromarray((values * (255 / full)).clip(0, 255).round().astype(np.uint8))
    if has_16_bits and np.asarray(image.convert("RGB")).max() <= _NEARLY_BLACK:
        warn(
            f"{origin} has 16 bits a channel but uses at most a quarter of their range, so it is "
            "read as nearly black. If it holds 12-bit values, as many scans do, scale them to "
            "the full range or save it with 8 bits."
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load(photo: Photo, least: int) -> Image.Image:
    """The photograph in RGB. A large one may be decoded smaller, but with no side under `least`."""
    if isinstance(photo, Image.Image):
        return _rgb(photo, getattr(photo, "filename", "") or "an image")
    with _opened(photo) as image:
        image.draft(None, (least, least))
        return _rgb(image, photo)


def upright_size(photo: Path | Embedded) -> tuple[int, int]:
    """The width and height after EXIF rotation."""
    with _opened(photo) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size
