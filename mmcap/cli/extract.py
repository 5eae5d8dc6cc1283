from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.base.errors import MmcapError, some
from mmcap.cli import options


def command(
    photos: Annotated[
        Path, Argument(help="A folder of photographs, or tar or Parquet files that hold them.")
    ],
    out: Annotated[Path, Option(help="The folder to write. An unfinished one is resumed.")],
    backbone: Annotated[
        str,
        Option(
            help="dinov2, siglip, resnet-50, resnet-101, vgg16, a name on the hub, or a folder."
        ),
    ] = "facebook/dinov2-small",
    detector: Annotated[
        str | None, Option(help="Find objects too: detr, a name on the hub, or a folder.")
    ] = None,
    boxes: Annotated[Path | None, Option(help="Take the objects' boxes from COCO JSON.")] = None,
    threshold: Annotated[float, Option(help="Keep objects that score above this.")] = 0.5,
    max_objects: Annotated[int, Option(min=1, help="Keep at most this many objects.")] = 7,
    size: Annotated[int, Option(help="The side of the square that the backbone sees.")] = 224,
    detector_size: Annotated[int, Option(help="The same for the detector.")] = 320,
    encoding: Annotated[
        str | None, Option(help="The encoding of --boxes, if it is not Unicode.")
    ] = None,
    shard: options.Shard = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Turn photographs into features for `mmcap prepare`."""
    done = mmcap.extract(
        photos,
        out,
        backbone=backbone,
        detector=detector,
        boxes=boxes,
        threshold=threshold,
        max_objects=max_objects,
        size=size,
        detector_size=detector_size,
        encoding=encoding,
        shard=shard,
        overwrite=overwrite,
    )
    objects = f" and {done['objects']:,} objects" if detector or boxes else ""
    print(f"wrote {done['images']:,} images{objects} to {out}")
    if done["waiting"]:
        print(
            f"other shards have {done['waiting']:,} photographs left; the last one joins them all"
        )
    if done["failed"]:
        raise MmcapError(
            f"left out {some(done['failed'])}. Repair or remove them, and run the same command."
        )
