from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.base.errors import some
from mmcap.cli import options


def command(
    run: options.Run,
    out: Annotated[Path, Option(help="The folder to write.")],
    last: Annotated[int | None, Option(help="Average this many of the last epochs.")] = None,
    epochs: Annotated[
        str | None, Option(help="Or average these, as in 7,9,10. Default: all that were kept.")
    ] = None,
) -> None:
    """Make a run whose weights are the mean of several checkpoints."""
    averaged = mmcap.average(run, out, last=last, epochs=options.integers(epochs, "--epochs"))
    print(f"wrote {out}, the mean of the epochs {some(averaged['epochs'], 20)}")
