"""Reading TFDS data sets from a folder. Nothing here asks a server for anything."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base.errors import MmcapError, some
from mmcap.base.files import read_json
from mmcap.data.tensorflow import tensorflow

_MARKER = "dataset_info.json"


@cache
def library() -> Any:
    if not (find_spec("tensorflow") and find_spec("tensorflow_datasets")):
        raise MmcapError(
            "TFDS needs the packages tensorflow and tensorflow-datasets. Install them."
        )
    tensorflow()
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    logging.getLogger("absl").setLevel(logging.ERROR)
    return tfds


def plain(value: Any) -> Any:
    """A Python string or number for one of TFDS's values."""
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode() if isinstance(value, bytes) else value


def versions_in(path: Path) -> list[Path]:
    """The data sets in a version's folder or in one above it, up to TFDS's data folder."""
    patterns = ("", "*/", "*/*/", "coco_captions/*/*/")
    return sorted({found.parent for inner in patterns for found in path.glob(inner + _MARKER)})


def _check_classes(content: Any, path: Path) -> None:
    """TFDS imports the module of each feature class that the file names."""
    for name in re.findall(r"'(?:pythonClassName|python_class_name|type)': (\S*)", repr(content)):
        if not name.startswith("'tensorflow_datasets.core.features."):
            raise MmcapError(f"{path} asks for the class {name[:80]}, which is not one of TFDS's.")


def read_examples(path: Path, feature: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each example's split, with its id, file name and one more feature."""
    if len(folders := versions_in(path)) != 1:
        raise MmcapError(
            f"{path} should hold one TFDS data set, and holds {some(folders) or 'none'}. "
            "Name its folder, as in tensorflow_datasets/coco_captions/2014/1.1.0."
        )
    _check_classes(read_json(folders[0] / "features.json"), folders[0] / "features.json")
    tfds = library()
    try:
        builder = tfds.builder_from_directory(folders[0].resolve())
        present = builder.info.features.keys()
        if absent := sorted({"image/id", feature} - present):
            raise MmcapError(f"{folders[0]} lacks the features {some(absent)} of coco_captions.")
        wanted = tfds.decode.PartialDecoding({"image/id", "image/filename", feature} & present)
        in_turn = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        for split in builder.info.splits:
            data = builder.as_dataset(split=split, decoders=wanted, read_config=in_turn)
            examples = list(data.as_numpy_iterator())
            if not builder.info.disable_shuffling:  # TFDS stored them in the order of a hash
                examples.sort(key=lambda example: example["image/id"])
            yield from ((split, example) for example in examples)
    except MmcapError:
        raise
    except Exception as error:  # TFDS, TensorFlow and protobuf share no base class
        raise MmcapError(f"TFDS cannot read {folders[0]}: {str(error)[:300]}") from error
