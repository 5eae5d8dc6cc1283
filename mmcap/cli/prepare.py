from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options


def _counts(images: int, captions: int) -> str:
    return f"{images:,} images, {captions:,} captions"


def command(
    format: Annotated[str, Argument(help="flickr or multi30k.")],
    path: Annotated[Path, Argument(help="The folder with the captions.")],
    out: Annotated[Path, Option(help="The data set to write.")],
    lang: Annotated[
        str | None, Option(help="The language, if the files name none. Default: en.")
    ] = None,
    task: Annotated[int | None, Option(min=1, max=2, help="Multi30K's task.")] = None,
    features: Annotated[Path | None, Option(help="A .npy file with a row an image.")] = None,
    feature_ids: Annotated[Path | None, Option(help="The image of each row, a line each.")] = None,
    objects: Annotated[Path | None, Option(help="A .npz file with a row an object.")] = None,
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
        overwrite=overwrite,
    )
    sizes = [(split["images"], sum(split["captions"].values())) for split in manifest["splits"]]
    print(_counts(*map(sum, zip(*sizes, strict=True))))
    for split, size in zip(manifest["splits"], sizes, strict=True):
        each = ", ".join(f"{lang} {n / size[0]:.3g}" for lang, n in split["captions"].items())
        print(f"{split['name']}: {_counts(*size)} (an image: {each})")
    image, found = (manifest["arrays"].get(name) for name in ("image", "object_features"))
    print(f"features: width {image['shape'][1]:,}" if image else "features: none")
    if found:
        print("objects: {:,} of width {:,}".format(*found["shape"]))
