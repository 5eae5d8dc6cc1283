from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.cli import options


def command(
    run: options.Run,
    data: Annotated[list[Path], Option(help="A data set from `mmcap embed`. May be repeated.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    checkpoint: options.Checkpoint = "best",
) -> None:
    """Give a model that learnt from captions a memory of them, which improves its captions."""
    done = mmcap.remember(run, data, out, checkpoint=checkpoint)
    print(f"wrote {out}, which remembers {done['captions']:,} captions")
