import json as json_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mmcap
from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.cli import options
from mmcap.cli.output import print_job


@options.decoding("attention", "mean_logprob")
def command(
    photos: Annotated[list[Path], Argument(metavar="PHOTO...", help="Photographs, or folders.")],
    model: Annotated[
        list[str] | None,
        Option(help="A run or a shipped name. Repeat it for an ensemble. Default: captioner."),
    ] = None,
    lang: options.Lang = None,
    source: Annotated[
        str | None, Option(help="A sentence to translate, with the photograph.")
    ] = None,
    match: Annotated[
        bool, Option("--match", help="Also give each caption's match with its photograph.")
    ] = False,
    pictures: Annotated[Path | None, Option(help="Draw each word's box, into this folder.")] = None,
    backbone: Annotated[str | None, Option(help="A folder with the backbone's weights.")] = None,
    detector: Annotated[str | None, Option(help="A folder with the detector's weights.")] = None,
    out: Annotated[
        Path | None, Option(help="Write to this .jsonl or .csv file, which can be resumed.")
    ] = None,
    shard: options.Shard = None,
    checkpoint: options.Checkpoint = "best",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **decoding: Any,
) -> None:
    """Describe photographs."""
    if not model and lang in (None, "en") and source is None:
        note("for everyday photographs, --model everyday writes much better captions")
    results = mmcap.caption(
        photos,
        model=model or "captioner",
        lang=lang,
        source=source,
        match=match,
        pictures=pictures,
        backbone=backbone,
        detector=detector,
        out=out,
        shard=shard,
        checkpoint=checkpoint,
        overwrite=overwrite,
        **decoding,
    )
    if isinstance(results, dict):
        print_job(results)
        return
    done = [result for result in results if "caption" in result]
    if json:
        print(json_module.dumps(done))
    else:
        for result in done:
            name = "" if len(results) == 1 and photos[0].is_file() else f"{result['image']}\t"
            for one in result.get("n_best", [result]):
                numbers = [f"{one[key]:.2f}" for key in ("score", "siglip_cosine") if key in one]
                print(name + "\t".join([one["caption"], *numbers]))
    if errors := [result["error"] for result in results if "error" in result]:
        raise MmcapError("\n       ".join(errors))
