from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options
from mmcap.cli.output import print_scores


def command(
    results: Annotated[Path, Argument(help="Captions with image ids: JSON, JSON Lines or CSV.")],
    images: Annotated[
        Path, Option(help="The folder of photographs, or a data set with SigLIP features.")
    ],
    backbone: options.Siglip = None,
    encoding: options.Encoding = None,
    intervals: options.Intervals = False,
    per_image: options.PerImage = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Score captions by how well they match their photographs, without references."""
    scores = mmcap.match(
        results,
        images,
        backbone=backbone,
        encoding=encoding,
        intervals=intervals,
        per_image=per_image,
        overwrite=overwrite,
    )
    print_scores(scores, json)
