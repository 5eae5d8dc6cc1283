"""The largest inputs that are read. They bound the time and memory that a broken file can cost."""

import math
from collections.abc import Sequence

from mmcap.io.errors import MmcapError

CAPTION = 5_000  # characters
LINE = 1_000_000  # characters, in any text but JSON and feature TSV
TEXT_FILE = 1 << 30  # bytes
UNPACKED_FILE = 1 << 27  # bytes of text from a .gz
YAML_FILE = 1 << 15  # characters
YAML_DEPTH = 20
YAML_VALUES = 10_000  # with every alias expanded
ARRAY_ROWS = 50_000_000
IMAGE_VALUES = 1 << 24  # numbers for one image
PHOTO = 120_000_000  # pixels
EMBEDDED_PHOTO = 1 << 28  # bytes of one photograph in a tar file
IMAGE_TEXT = 1 << 20  # bytes in a file with the captions of one image
TSV_LINE = 1 << 26  # bytes


def check_caption(text: str, where: object) -> None:
    if len(text) > CAPTION:
        raise MmcapError(
            f"{where}: a caption has {len(text):,} characters, and the limit is {CAPTION:,}. "
            "Look for a missing line break or quotation mark."
        )


def check_shape(shape: Sequence[int], where: object) -> None:
    """Check the declared shape of an array with a row for each image or object."""
    if min(shape, default=0) < 0:
        raise MmcapError(f"{where} declares the shape {tuple(shape)}. The file is damaged.")
    if shape and (shape[0] > ARRAY_ROWS or math.prod(shape[1:]) > IMAGE_VALUES):
        raise MmcapError(
            f"{where} declares the shape {tuple(shape)}, and the limit is {ARRAY_ROWS:,} rows of "
            f"{IMAGE_VALUES:,} numbers. Is the file damaged?"
        )
