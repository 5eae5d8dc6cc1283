from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.cli import options


def command(
    run: options.Run,
    out: Annotated[Path, Option(help="The folder to write.")],
    checkpoint: options.Checkpoint = "best",
) -> None:
    """Write a small copy of a run that others can load."""
    packed = mmcap.pack(run, out, checkpoint=checkpoint)
    print(f"wrote {out}, {packed['bytes'] / 1e6:.1f} MB")
