import json as json_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mmcap
from mmcap.base.console import warn
from mmcap.base.errors import some
from mmcap.cli import options
from mmcap.cli.output import print_arrays

_SPREAD = "{mean:.1f} ({min} to {max})"


def _print_run(run: dict[str, Any]) -> None:
    config = run["config"]
    reads = ", ".join(f"{name} ({width:,})" for name, width in run["inputs"].items()) or "nothing"
    print(f"model: {config['model.kind']}, {run['parameters']:,} parameters")
    print(f"reads {reads}; writes {'; '.join(run['tasks']) or config['data.target']}")
    print("vocabulary:", ", ".join(f"{lang} {n:,} words" for lang, n in run["words"].items()))
    best = "; the best is {epoch}, with validation BLEU-4 {val_bleu4:.2f} and CIDEr {val_cider:.2f}"
    print(f"epochs: {run['epochs']}{best.format(**run['best']) if run['best'] else ''}")
    if kept := run["kept_epochs"] or run["weights_from"]:
        print(f"it has the weights of the epochs {some(kept, 20)}")


def _print_split(name: str, split: dict[str, Any]) -> None:
    print(f"{name}: {split['images']:,} images")
    for lang, own in split["languages"].items():
        covered = "" if own["coverage"] is None else f"; {own['coverage']:.1f}% in the vocabulary"
        lengths = _SPREAD.format(**own["words_per_caption"])
        print(
            f"  {lang}: {own['captions']:,} captions of {lengths} words, "
            f"{own['distinct_words']:,} distinct{covered}"
        )
    if objects := split.get("objects"):
        print(f"  objects: {_SPREAD.format(**objects)}; {objects['images_without']:,} have none")


def command(
    path: Annotated[Path, Argument(help="A data set or a run.")],
    data: options.OtherData = None,
    against: Annotated[
        Path | None, Option(help="Another data set, to check for shared images and sentences.")
    ] = None,
    checkpoint: options.Checkpoint = "best",
    json: options.Json = False,
) -> None:
    """Show sizes, lengths, vocabulary coverage, objects, and what could spoil a score."""
    facts = mmcap.inspect(path, data=data, checkpoint=checkpoint, against=against)
    if json:
        print(json_module.dumps(facts))
        return
    if "run" in facts:
        _print_run(facts["run"])
    if "splits" in facts:
        for name, split in facts["splits"].items():
            _print_split(name, split)
        print_arrays(facts["arrays"], facts["origin"])
        if not facts["overlaps"]:
            print("no image is in two splits")
    for warning in facts["warnings"]:
        warn(warning)
