from pathlib import Path
from typing import Annotated, Any

from typer import Option

import mmcap
from mmcap.cli import options


@options.decoding("sampling", "output", "batch")
def command(
    run: options.Run,
    out: Annotated[Path, Option(help="The folder to write.")],
    lang: options.Lang = None,
    without: options.Without = None,
    checkpoint: options.Checkpoint = "best",
    scores: Annotated[bool, Option("--scores", help="Return each caption's score too.")] = False,
    **decoding: Any,
) -> None:
    """Write a run's whole search as an artifact that JAX alone can run."""
    description = mmcap.export(
        run,
        out,
        lang=lang,
        without=without,
        checkpoint=checkpoint,
        scores=scores,
        **decoding,
    )
    print(f"wrote {out / 'search.jax'}, which takes")
    for name, array in description["inputs"].items():
        print(f"  {name}: {array['dtype']}[{', '.join(array['shape'])}]")
