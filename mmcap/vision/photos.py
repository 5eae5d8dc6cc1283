"""Finding photographs, and decoding them as their owners see them."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mmcap.base import limits
from mmcap.base.errors import MmcapError
from mmcap.base.files import listing
from mmcap.ingest.records import IMAGE_EXTENSION, Record

Photo = Path | Image.Image

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # others can start programs
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit


def _within(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    for path in listing(folder):
        if path.is_dir():
            if path.resolve() not in above:  # a link can lead back up
                yield from _within(path, above | {path.resolve()})
        elif re.fullmatch(IMAGE_EXTENSION, path.suffix):
            yield path


def photos_in(folder: Path) -> list[Path]:
    """The photographs in a folder and those below it, by name, less the hidden ones."""
    if not folder.is_dir():
        raise MmcapError(f"{folder} is not a folder. Name the one with the photographs.")
    if not (found := list(_within(folder, frozenset({folder.resolve()})))):
        raise MmcapError(f"{folder} holds no photographs ({', '.join(_FORMATS)}).")
    return found


def as_record(path: Path, folder: Path) -> Record:
    """It is known by its path in the folder, or by the number that ends its name, as in COCO."""
    number = re.search(r"\d+$", path.stem)
    return Record(path.relative_to(folder).as_posix(), None, {}, number[0] if number else None)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than the limit of {limits.PHOTO:,} pixels. Scale it down."
    if not path.is_file():
        raise MmcapError(f"{path} does not exist, or is no ordinary file.")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > limits.PHOTO:
                raise MmcapError(too_large)
            yield image
    except MmcapError:
        raise
    except Image.DecompressionBombError as error:
        raise MmcapError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise MmcapError(f"{path} is damaged, or is none of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # Pillow's decoders raise all kinds
        raise MmcapError(f"{path} is damaged ({error}).") from error


def _rgb(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep greys to white
        values = np.asarray(image, np.float32)
        full = 65535 if image.mode.startswith("I;16") else values.max() or 1
        image = Image.fromarray((values * (255 / full)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load(photo: Photo, least: int) -> Image.Image:
    """The photograph in RGB. A large JPEG is decoded smaller, but to no side under `least`."""
    if not isinstance(photo, Path):
        return _rgb(photo)
    with _opened(photo) as image:
        image.draft(None, (least, least))
        return _rgb(image)


def upright_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size
