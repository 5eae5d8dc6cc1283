from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.cli import options
from mmcap.cli.output import print_scores


def command(
    run: options.Run,
    split: options.Split,
    data: options.OtherData = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    batch_size: options.BatchSize = None,
    shuffle: Annotated[
        str | None, Option(help="A control: give each image another's image or source.")
    ] = None,
    metrics: options.Metrics = None,
    lowercase: options.Lowercase = False,
    idf: options.Idf = None,
    paraphrases: options.Paraphrases = None,
    out: Annotated[Path | None, Option(help="Also write the captions here.")] = None,
    per_image: options.PerImage = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Caption a split with a run's best checkpoint, and score it."""
    scores = mmcap.evaluate(
        run,
        split,
        data=data,
        beam=beam,
        length_penalty=length_penalty,
        batch_size=batch_size,
        shuffle=shuffle,
        metrics=metrics,
        lowercase=lowercase,
        idf=idf,
        paraphrases=paraphrases,
        out=out,
        per_image=per_image,
        overwrite=overwrite,
    )
    print_scores(scores, json, required=metrics is not None)
