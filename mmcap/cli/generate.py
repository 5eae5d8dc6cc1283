from pathlib import Path
from typing import Annotated, Any

from typer import Option

import mmcap
from mmcap.cli import options


@options.decoding()
def command(
    run: options.Runs,
    split: options.Split,
    out: Annotated[
        Path, Option(help="The file to write: .json (COCO results), .jsonl, .csv or .txt.")
    ],
    data: options.OtherData = None,
    lang: options.Lang = None,
    without: options.Without = None,
    sources: Annotated[Path | None, Option(help="New source sentences, a line an image.")] = None,
    encoding: options.Encoding = None,
    checkpoint: options.Checkpoint = "best",
    overwrite: options.Overwrite = False,
    **decoding: Any,
) -> None:
    """Write a run's captions for a split."""
    results = mmcap.generate(
        run,
        split,
        out,
        data=data,
        lang=lang,
        without=without,
        sources=sources,
        encoding=encoding,
        checkpoint=checkpoint,
        overwrite=overwrite,
        **decoding,
    )
    print(f"wrote {len(results):,} captions to {out}")
