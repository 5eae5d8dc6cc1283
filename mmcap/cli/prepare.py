from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options
from mmcap.cli.output import print_arrays

_FORMATS = (
    "table (your own file or folder), flickr, multi30k, coco, karpathy, iapr, groundedtranslation "
    "or tfds. table recognises imagefolder, parquet, sidecars and webdataset, which are names too."
)


def _counts(images: int, captions: int) -> str:
    return f"{images:,} images, {captions:,} captions"


def command(
    format: Annotated[str, Argument(help=_FORMATS)],
    path: Annotated[Path, Argument(help="The file or folder with the captions.")],
    out: Annotated[Path, Option(help="The data set to write.")],
    lang: Annotated[
        str | None, Option(help="The language, if the files name none. Default: en.")
    ] = None,
    task: Annotated[int | None, Option(min=1, max=2, help="Multi30K's task.")] = None,
    features: Annotated[
        Path | None, Option(help="Image vectors: .npy, .npz, HDF5, .mat, .tsv or a folder.")
    ] = None,
    feature_ids: Annotated[
        Path | None, Option(help="A text file that names the image of each row.")
    ] = None,
    objects: Annotated[
        Path | None, Option(help="Object features or spatial maps, in the same kinds of file.")
    ] = None,
    boxes: Annotated[
        Path | None, Option(help="The objects' boxes: COCO JSON, TFDS, or a folder of .npy.")
    ] = None,
    image_size: Annotated[
        tuple[int, int] | None,
        Option(metavar="W H", help="The size of every image, for boxes in pixels."),
    ] = None,
    extractor: Annotated[
        str | None, Option(help="What made the features. A run then refuses another's.")
    ] = None,
    skip_damaged: Annotated[
        bool, Option("--skip-damaged", help="Skip damaged rows of a feature TSV.")
    ] = False,
    split: Annotated[str | None, Option(help="Put every image in this one split.")] = None,
    seed: Annotated[int, Option(min=0, help="The seed for drawing splits.")] = 0,
    keep_restval: Annotated[
        bool, Option("--keep-restval", help="Keep Karpathy's restval out of train.")
    ] = False,
    tokens: Annotated[
        bool, Option("--tokens", help="Train on Karpathy's tokens. References stay raw.")
    ] = False,
    all_clauses: Annotated[
        bool, Option("--all-clauses", help="Keep IAPR-TC12's whole description.")
    ] = False,
    encoding: Annotated[
        str | None, Option(help="The encoding of files that are not Unicode, such as cp1250.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Join captions to their features, check them, and store them as a data set."""
    manifest = mmcap.prepare(
        format,
        path,
        out,
        lang=lang,
        task=task,
        features=features,
        feature_ids=feature_ids,
        objects=objects,
        boxes=boxes,
        image_size=image_size,
        extractor=extractor,
        skip_damaged=skip_damaged,
        split=split,
        seed=seed,
        keep_restval=keep_restval,
        tokens=tokens,
        all_clauses=all_clauses,
        encoding=encoding,
        overwrite=overwrite,
    )
    sizes = [(entry["images"], sum(entry["captions"].values())) for entry in manifest["splits"]]
    print(_counts(*map(sum, zip(*sizes, strict=True))))
    for entry, size in zip(manifest["splits"], sizes, strict=True):
        each = ", ".join(f"{code} {n / size[0]:.3g}" for code, n in entry["captions"].items())
        print(f"{entry['name']}: {_counts(*size)}" + (f" (an image: {each})" if each else ""))
    print_arrays(manifest["arrays"], manifest["origin"])
