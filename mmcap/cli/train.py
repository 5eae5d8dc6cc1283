from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options
from mmcap.cli.output import print_scores


def command(
    config: Annotated[str, Argument(help="A YAML file, or a shipped name such as elliott/mlm.")],
    data: Annotated[
        list[Path], Option(help="A data set made by `mmcap prepare`. May be repeated.")
    ],
    out: Annotated[Path, Option(help="The run folder. An existing run is resumed.")],
    overrides: options.Overrides = None,
    source_run: Annotated[
        Path | None, Option(help="A finished run to use as the source model.")
    ] = None,
    init: Annotated[Path | None, Option(help="A run whose weights a new run starts from.")] = None,
    checkpoint: options.Checkpoint = "best",
) -> None:
    """Train a model, or resume its run."""
    best = mmcap.train(
        config, data, out, overrides or (), source_run=source_run, init=init, checkpoint=checkpoint
    )
    print_scores({key: best[key] for key in ("epoch", "val_bleu4", "val_perplexity")})
