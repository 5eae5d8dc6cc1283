from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.cli import options


def command(
    run: options.Run,
    out: Annotated[Path, Option(help="The folder to write.")],
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
) -> None:
    """Write a run's whole search as an artifact that JAX alone can run."""
    inputs = mmcap.export(run, out, beam=beam, length_penalty=length_penalty)["inputs"]
    print(f"wrote {out / 'search.jax'}, which takes")
    for name, array in inputs.items():
        print(f"  {name}: {array['dtype']}[{', '.join(array['shape'])}]")
