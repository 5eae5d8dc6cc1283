from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.cli import options


def command(
    run: options.Run,
    out: Annotated[Path, Option(help="The folder to write.")],
    lang: options.Lang = None,
    without: options.Without = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    no_repeat: options.NoRepeat = None,
) -> None:
    """Write a run's whole search as an artifact that JAX alone can run."""
    description = mmcap.export(
        run,
        out,
        lang=lang,
        without=without,
        beam=beam,
        length_penalty=length_penalty,
        no_repeat=no_repeat,
    )
    print(f"wrote {out / 'search.jax'}, which takes")
    for name, array in description["inputs"].items():
        print(f"  {name}: {array['dtype']}[{', '.join(array['shape'])}]")
