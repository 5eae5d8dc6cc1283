"""Reading TFDS data sets from a folder. Nothing here asks a server for anything."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base.console import quiet_logger
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import read_utf8_json
from mmcap.data.tensorflow import tensorflow

_MARKER = "dataset_info.json"


@contextmanager
def library() -> Iterator[Any]:
    """Yield TFDS with its cloud look-ups turned off, and restore its settings afterwards."""
    if not (find_spec("tensorflow") and find_spec("tensorflow_datasets")):
        raise MmcapError(
            "TFDS needs the packages tensorflow and tensorflow-datasets. Install them."
        )
    with quiet_logger("absl"):
        tensorflow()
        import tensorflow_datasets as tfds

        with tfds.core.utils.temporary_assignment(
            tfds.core.utils.gcs_utils, "_is_gcs_disabled", True
        ):
            yield tfds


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


def _examples(tfds: Any, folder: Path, feature: str) -> Iterator[tuple[str, dict[str, Any]]]:
    builder = tfds.builder_from_directory(folder.resolve())
    present = builder.info.features.keys()
    if absent := sorted({"image/id", feature} - present):
        raise MmcapError(f"{folder} lacks the features {some(absent)} of coco_captions.")
    wanted = tfds.decode.PartialDecoding({"image/id", "image/filename", feature} & present)
    in_turn = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    for split in builder.info.splits:
        data = builder.as_dataset(split=split, decoders=wanted, read_config=in_turn)
        examples = list(data.as_numpy_iterator())
        if not builder.info.disable_shuffling:  # TFDS stored them in the order of a hash
            examples.sort(key=lambda example: example["image/id"])
        yield from ((split, example) for example in examples)


def read_examples(path: Path, feature: str) -> list[tuple[str, dict[str, Any]]]:
    """Each example's split, with its id, file name and one more feature."""
    if len(folders := versions_in(path)) != 1:
        raise MmcapError(
            f"{path} should hold one TFDS data set, and holds {some(folders) or 'none'}. "
            "Name its folder, as in tensorflow_datasets/coco_captions/2014/1.1.0."
        )
    _check_classes(read_utf8_json(folders[0] / "features.json"), folders[0] / "features.json")
    with library() as tfds:
        try:
            return list(_examples(tfds, folders[0], feature))
        except MmcapError:
            raise
        except Exception as error:  # TFDS, TensorFlow and protobuf share no base class
            raise MmcapError(f"TFDS cannot read {folders[0]}: {str(error)[:300]}") from error
