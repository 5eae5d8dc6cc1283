from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options
from mmcap.cli.output import print_scores


def command(
    results: Annotated[
        Path, Argument(help="Captions: JSON, JSON Lines, CSV, or text with one on each line.")
    ],
    references: Annotated[
        list[Path],
        Option(help="A data set, anything that prepare reads, or line-aligned text (repeatable)."),
    ],
    lang: Annotated[str | None, Option(help="The captions' language.")] = None,
    split: Annotated[
        str | None, Option(help="The references' split, if the results leave it open.")
    ] = None,
    format: Annotated[
        str | None,
        Option(help="The references' format, as for prepare, or lines. Default: detected."),
    ] = None,
    encoding: options.Encoding = None,
    task: Annotated[int | None, Option(min=1, max=2, help="Multi30K's task.")] = None,
    all_clauses: Annotated[
        bool, Option("--all-clauses", help="Keep IAPR-TC12's whole description.")
    ] = False,
    metrics: options.Metrics = None,
    tokenizer: options.Tokenizer = None,
    intervals: options.Intervals = False,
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
        format=format,
        encoding=encoding,
        task=task,
        all_clauses=all_clauses,
        metrics=metrics,
        tokenizer=tokenizer,
        intervals=intervals,
        lowercase=lowercase,
        idf=idf,
        paraphrases=paraphrases,
        per_image=per_image,
        overwrite=overwrite,
    )
    print_scores(scores, json, required=metrics is not None)
