from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.cli import options


def command(
    run: options.Runs,
    split: options.Split,
    out: Annotated[Path, Option(help="COCO results JSON, or a .txt file with a line an image.")],
    data: options.OtherData = None,
    lang: options.Lang = None,
    without: options.Without = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    no_repeat: options.NoRepeat = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    n_best: Annotated[
        int | None, Option(min=1, help="Add this many hypotheses or samples, with scores.")
    ] = None,
    attention: Annotated[
        bool, Option("--attention", help="Add each word's attention weights.")
    ] = False,
    sources: Annotated[Path | None, Option(help="New source sentences, a line an image.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a run's captions for a split."""
    results = mmcap.generate(
        run,
        split,
        out,
        data=data,
        lang=lang,
        without=without,
        beam=beam,
        length_penalty=length_penalty,
        no_repeat=no_repeat,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        batch_size=batch_size,
        n_best=n_best,
        attention=attention,
        sources=sources,
        overwrite=overwrite,
    )
    print(f"wrote {len(results):,} captions to {out}")
