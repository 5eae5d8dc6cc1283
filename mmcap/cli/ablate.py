from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.base.files import read_utf8
from mmcap.cli import options


def command(
    study: Annotated[str, Argument(help="A YAML file, or a shipped name such as studies/elliott.")],
    data: options.Data,
    out: Annotated[Path, Option(help="The study's folder. An existing study is resumed.")],
    overrides: options.Overrides = None,
    seeds: Annotated[str | None, Option(help="Seeds in place of the study's, as in 0,1,2.")] = None,
    together: Annotated[
        bool | None,
        Option(
            "--together/--in-turn", help="Train seeds in one program. Default: on a GPU or TPU."
        ),
    ] = None,
) -> None:
    """Train and score a grid of configs and seeds, and write its tables."""
    chosen = options.integers(seeds, "--seeds")
    mmcap.ablate(study, data, out, overrides or (), seeds=chosen, together=together)
    print(read_utf8(out / "results.md"), end="")
