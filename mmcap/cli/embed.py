from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options


def command(
    captions: Annotated[
        Path, Argument(help="A data set, or a .txt file with an English caption on each line.")
    ],
    out: Annotated[Path, Option(help="The data set to write. An interrupted one is resumed.")],
    pairs: Annotated[
        Path | None, Option(help="Learn how captions relate to photographs from this data set.")
    ] = None,
    backbone: options.Siglip = None,
    encoding: options.Encoding = None,
) -> None:
    """Make a data set to train a captioner on, from captions without photographs."""
    manifest = mmcap.embed(captions, out, pairs=pairs, backbone=backbone, encoding=encoding)
    sizes = ", ".join("{name} {images:,}".format(**split) for split in manifest["splits"])
    print(f"wrote {out}, with a vector for each image: {sizes}")
