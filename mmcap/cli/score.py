from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options
from mmcap.cli.output import print_scores


def command(
    results: Annotated[Path, Argument(help="COCO results JSON, or text with a line an image.")],
    references: Annotated[
        list[Path],
        Option(help="A data set, COCO JSON, a table, or line-aligned text (repeatable)."),
    ],
    lang: Annotated[str | None, Option(help="The captions' language.")] = None,
    split: Annotated[
        str | None, Option(help="The data set's split, if the results leave it open.")
    ] = None,
    metrics: options.Metrics = None,
    lowercase: options.Lowercase = False,
    idf: options.Idf = None,
    paraphrases: options.Paraphrases = None,
    per_image: options.PerImage = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Score any system's captions against references."""
    scores = mmcap.score(
        results,
        references,
        lang=lang,
        split=split,
        metrics=metrics,
        lowercase=lowercase,
        idf=idf,
        paraphrases=paraphrases,
        per_image=per_image,
        overwrite=overwrite,
    )
    print_scores(scores, json, required=metrics is not None)
