"""Writing a prepared data set as a TFDS data set."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.base.writing import NOTHING, is_vacant, staged
from mmcap.data.store import Split, Store
from mmcap.ingest.tfds import library

_SHARD = 4096  # examples
_YX = [1, 0, 3, 2]  # TFDS orders a box's corners ymin, xmin, ymax, xmax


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
