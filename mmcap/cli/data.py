"""The commands that read files of captions: prepare, score and to-tfds."""

from pathlib import Path
from typing import Any

import mmcap
from mmcap.cli import options as shared
from mmcap.cli.options import REQUIRED, argument, option, switch, takes
from mmcap.cli.output import print_arrays, print_scores

_FORMATS = (
    "table (your own file or folder), flickr, multi30k, coco, karpathy, iapr, groundedtranslation "
    "or tfds. table recognises imagefolder, parquet, sidecars and webdataset, which are names too."
)


def _counts(images: int, captions: int) -> str:
    return f"{images:,} images, {captions:,} captions"


@takes(
    format=argument(str, _FORMATS),
    path=argument(Path, "The file or folder with the captions."),
    out=option(Path, "The data set to write.", REQUIRED),
    lang=option(str, "The language, if the files name none. Default: en."),
    features=option(Path, "Image vectors: .npy, .npz, HDF5, .mat, .tsv or a folder."),
    feature_ids=option(Path, "A text file that names the image of each row."),
    objects=option(Path, "Object features or spatial maps, in the same kinds of file."),
    boxes=option(Path, "The objects' boxes: COCO JSON, TFDS, or a folder of .npy."),
    image_size=option(tuple[int, int], "Every image's size, for boxes in pixels.", metavar="W H"),
    extractor=option(str, "What made the features. A run then refuses another's."),
    skip_damaged=switch("--skip-damaged", "Skip damaged rows of a feature TSV."),
    split=option(str, "Put every image in this one split."),
    seed=option(int, "The seed for drawing splits.", 0, min=0),
    keep_restval=switch("--keep-restval", "Keep Karpathy's restval out of train."),
    tokens=switch("--tokens", "Train on Karpathy's tokens. References stay raw."),
    **shared.CORPORA,
    **shared.READING_TEXT,
    **shared.CAPTION_COLUMNS,
    overwrite=shared.OVERWRITE,
)
def prepare(**given: Any) -> None:
    """Join captions to their features, check them, and store them as a data set."""
    manifest = mmcap.prepare(**given)
    sizes = [(entry["images"], sum(entry["captions"].values())) for entry in manifest["splits"]]
    print(_counts(*map(sum, zip(*sizes, strict=True))))
    for entry, size in zip(manifest["splits"], sizes, strict=True):
        each = ", ".join(f"{code} {n / size[0]:.3g}" for code, n in entry["captions"].items())
        print(f"{entry['name']}: {_counts(*size)}" + (f" (an image: {each})" if each else ""))
    print_arrays(manifest["arrays"], manifest["origin"])


@takes(
    results=argument(Path, "Captions: JSON, JSON Lines, CSV, or text with one on each line."),
    **shared.AGAINST_REFERENCES,
    per_image=shared.PER_IMAGE,
    overwrite=shared.OVERWRITE,
    json=shared.JSON,
)
def score(json: bool, metrics: str | None, **given: Any) -> None:
    """Score any system's captions against references."""
    scores = mmcap.score(metrics=metrics, **given)
    print_scores(scores, json, required=metrics is not None)


@takes(
    data=argument(Path, "A data set made by `mmcap prepare`."),
    out=option(Path, "The folder for `tfds.builder_from_directory`.", REQUIRED),
)
def to_tfds(**given: Any) -> None:
    """Write a prepared data set as a TFDS data set."""
    for split, examples in mmcap.to_tfds(**given).items():
        print(f"{split}: {examples:,} examples")
