"""Reading and writing TFDS data sets in a folder. Nothing here asks a server for anything."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.data.captions import split_name
from mmcap.data.store import Split, Store
from mmcap.data.stream import tensorflow
from mmcap.ingest.records import Corpus, ReadOptions, Record
from mmcap.io.console import quiet_logger
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import PathLike, read_utf8_json
from mmcap.io.validation import checked
from mmcap.io.writing import NOTHING, is_vacant, staged

_SHARD = 4096  # examples
_YX = [1, 0, 3, 2]  # TFDS orders a box's corners ymin, xmin, ymax, xmax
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


def read_tfds(path: Path, options: ReadOptions) -> Corpus:
    """Read a data set with the features of `coco_captions`. Its images are never decoded."""
    records = []
    for split, example in read_examples(path, "captions"):
        texts = [plain(text) for text in example["captions"]["text"]]
        languages = example["captions"].get("language", [options.language] * len(texts))
        captions: dict[str, list[str]] = {}
        for lang, text in zip(languages, texts, strict=True):
            captions.setdefault(plain(lang), []).append(text)
        image, name = plain(example["image/id"]), plain(example.get("image/filename"))
        records.append(Record(image, split_name(split), captions, name))
    return Corpus(records)


def _features(tfds: Any, data: Store, numbered: bool) -> Any:
    def vector(name: str) -> Any:
        shape = data.arrays[name].shape[1:]
        return tfds.features.Tensor(shape=shape, dtype=np.float32)

    features = {
        "image/id": np.int64 if numbered else np.str_,
        "captions": tfds.features.Sequence({"text": np.str_, "language": np.str_}),
    }
    if "image" in data.arrays:
        features["image/features"] = vector("image")
    if "object_features" in data.arrays:
        columns = {
            "features": ("object_features", vector("object_features")),
            "bbox": ("object_boxes", tfds.features.BBoxFeature()),
            "score": ("object_scores", np.float32),
            "label": ("object_labels", np.int64),
        }
        features["objects"] = tfds.features.Sequence(
            {key: kind for key, (array, kind) in columns.items() if array in data.arrays}
        )
    return tfds.features.FeaturesDict(features)


def _example(tfds: Any, split: Split, image: int, numbered: bool) -> dict[str, Any]:
    arrays, row = split.arrays, split.rows[image]
    example: dict[str, Any] = {
        "image/id": split.ids[image] if numbered else str(split.ids[image]),
        "captions": [
            {"text": text, "language": lang}
            for lang, texts in split.texts[image].items()
            for text in texts
        ],
    }
    if "image" in arrays:
        example["image/features"] = arrays["image"][row].astype(np.float32)
    if "object_features" in arrays:
        own = slice(*arrays["object_offsets"][row : row + 2])
        objects = example["objects"] = {"features": arrays["object_features"][own].astype("f4")}
        if "object_boxes" in arrays:
            boxes = arrays["object_boxes"][own][:, _YX].clip(0, 1).tolist()
            objects["bbox"] = [tfds.features.BBox(*box) for box in boxes]
        if "object_scores" in arrays:
            objects["score"] = arrays["object_scores"][own].astype(np.float32)
        if "object_labels" in arrays:
            objects["label"] = arrays["object_labels"][own].astype(np.int64)
    return example


@checked
def to_tfds(data: PathLike, out: PathLike) -> dict[str, int]:
    """Write a prepared data set for `tfds.builder_from_directory(out)`, in its own order.

    Args:
        data: A data set made by `prepare`.
        out: The folder to write. It must be missing or empty.

    Returns:
        The number of examples in each split.

    >>> import mmcap
    >>> _ = Path("cats.csv").write_text("image,caption\\na.jpg,A cat.\\nb.jpg,A kitten.\\n")
    >>> _ = mmcap.prepare("table", "cats.csv", "cats", split="test")
    >>> to_tfds("cats", "cats_tfds")
    {'test': 2}
    """
    dataset, out = Store(data), Path(out)
    if not is_vacant(out):
        raise MmcapError(f"{out} exists. Choose another --out.")
    splits = {re.sub(r"\W", "_", s.name, flags=re.ASCII): s for s in dataset.all_splits()}
    if len(splits) < len(dataset.split_names) or "all" in splits:
        raise MmcapError(f"TFDS cannot tell the splits of {data} apart. Give them plainer names.")
    numbered = all(isinstance(image, int) for split in splits.values() for image in split.ids)
    with library() as tfds, staged(out, replacing=NOTHING) as folder:
        folder.mkdir()
        identity = tfds.core.DatasetIdentity(
            name="mmcap", version=tfds.core.Version("1.0.0"), data_dir=str(folder), module_name=""
        )
        features = _features(tfds, dataset, numbered)
        info = tfds.core.DatasetInfo(builder=identity, features=features, disable_shuffling=True)
        writer = tfds.core.SequentialWriter(info, _SHARD)
        writer.initialize_splits(list(splits))
        for name, split in splits.items():
            for image in range(len(split)):
                writer.add_examples({name: [_example(tfds, split, image, numbered)]})
        writer.close_all()
    return {name: len(split) for name, split in splits.items()}
