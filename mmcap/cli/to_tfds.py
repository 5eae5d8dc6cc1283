from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap


def command(
    data: Annotated[Path, Argument(help="A data set made by `mmcap prepare`.")],
    out: Annotated[Path, Option(help="The folder for `tfds.builder_from_directory`.")],
) -> None:
    """Write a prepared data set as a TFDS data set."""
    for split, examples in mmcap.to_tfds(data, out).items():
        print(f"{split}: {examples:,} examples")
