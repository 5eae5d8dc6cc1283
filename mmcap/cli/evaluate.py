from pathlib import Path
from typing import Annotated, Any

from typer import Option

import mmcap
from mmcap.cli import options
from mmcap.cli.output import print_score_rows, print_scores


@options.decoding("output")
def command(
    run: options.Runs,
    split: options.Split,
    data: options.OtherData = None,
    lang: options.Lang = None,
    without: options.Without = None,
    shuffle: Annotated[
        str | None, Option(help="A control: give each image another's image or source.")
    ] = None,
    mask_source: Annotated[
        float | None, Option(help="A control: hide this share of the source words.")
    ] = None,
    metrics: options.Metrics = None,
    tokenizer: options.Tokenizer = None,
    intervals: options.Intervals = False,
    lowercase: options.Lowercase = False,
    idf: options.Idf = None,
    paraphrases: options.Paraphrases = None,
    out: Annotated[Path | None, Option(help="Also write the captions here.")] = None,
    per_image: options.PerImage = None,
    checkpoint: Annotated[
        str, Option(help="The weights to use: best, last, an epoch, or all for a row each.")
    ] = "best",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **decoding: Any,
) -> None:
    """Caption a split with a run, and score it."""
    scores = mmcap.evaluate(
        run,
        split,
        data=data,
        lang=lang,
        without=without,
        shuffle=shuffle,
        mask_source=mask_source,
        metrics=metrics,
        tokenizer=tokenizer,
        intervals=intervals,
        lowercase=lowercase,
        idf=idf,
        paraphrases=paraphrases,
        out=out,
        per_image=per_image,
        checkpoint=checkpoint,
        overwrite=overwrite,
        **decoding,
    )
    show = print_score_rows if isinstance(scores, list) else print_scores
    show(scores, json, required=metrics is not None)
