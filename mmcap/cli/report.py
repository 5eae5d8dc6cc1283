from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options


def command(
    runs: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]PATH...",
            help="Runs, shipped names, studies or files of captions. Those with the same NAME are "
            "seeds of one system.",
        ),
    ],
    out: Annotated[Path, Option(help="The HTML file to write.")],
    split: options.Split = "val",
    data: options.OtherData = None,
    references: Annotated[
        list[Path] | None,
        Option(help="For files of captions alone: their references, as for score (repeatable)."),
    ] = None,
    encoding: Annotated[
        str | None, Option(help="The encoding of files that are not Unicode, such as cp1250.")
    ] = None,
    images: Annotated[Path | None, Option(help="The folder with the photographs.")] = None,
    lang: options.Lang = None,
    baseline: Annotated[
        str | None, Option(help="The system to compare with. Default: the first.")
    ] = None,
    metrics: options.Metrics = None,
    tokenizer: options.Tokenizer = None,
    intervals: options.Intervals = False,
    sentence_metric: Annotated[str, Option(help="Ranks single captions.")] = "cider",
    beam: Annotated[int | None, Option(help="The beam width. Default: each run's.")] = None,
    seed: Annotated[int, Option(min=0, help="Picks the images that are shown.")] = 0,
    assets: Annotated[
        Path | None, Option(help="A folder for the figures (SVG, PDF) and tables (CSV, LaTeX).")
    ] = None,
    checkpoint: options.Checkpoint = "best",
    overwrite: options.Overwrite = False,
) -> None:
    """Write one self-contained page with scores, curves, examples and attention."""
    mmcap.report(
        runs,
        out,
        split=split,
        data=data,
        references=references or None,
        encoding=encoding,
        images=images,
        lang=lang,
        baseline=baseline,
        metrics=metrics,
        tokenizer=tokenizer,
        intervals=intervals,
        sentence_metric=sentence_metric,
        beam=beam,
        seed=seed,
        assets=assets,
        checkpoint=checkpoint,
        overwrite=overwrite,
    )
    print(f"wrote {out}")
