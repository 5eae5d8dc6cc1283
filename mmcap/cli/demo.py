from pathlib import Path
from typing import Annotated

from typer import Option

import mmcap
from mmcap.cli.output import print_scores


def command(
    out: Annotated[Path | None, Option(help="Keep the data and the runs in this folder.")] = None,
) -> None:
    """Train and score two small models on generated scenes, with no download."""
    for model in mmcap.demo(out):
        print(f"\n{model['config']}, in {model['lang']}")
        print_scores({key: model["scores"][key] for key in ("bleu4", "cider", "perplexity")})
        for sample in model["samples"]:
            print(f"{sample['image_id']} shows: {sample['reference']}")
            print(f"{'the model says':>20}: {sample['caption']}")
