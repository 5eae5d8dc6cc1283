from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options


def command(
    run: options.Run,
    captions: Annotated[Path, Argument(help="COCO results JSON, or text with a line an image.")],
    split: options.Split,
    out: Annotated[Path, Option(help="The JSON file to write.")],
    data: options.OtherData = None,
    lang: options.Lang = None,
    without: options.Without = None,
    encoding: options.Encoding = None,
    checkpoint: options.Checkpoint = "best",
    overwrite: options.Overwrite = False,
) -> None:
    """Write the log-probability of given captions, for each token and each sentence."""
    results = mmcap.logprob(
        run,
        captions,
        split,
        out,
        data=data,
        lang=lang,
        without=without,
        encoding=encoding,
        checkpoint=checkpoint,
        overwrite=overwrite,
    )
    print(f"wrote the log-probabilities of {len(results):,} captions to {out}")
