"""Arguments and options that several commands share."""

from collections.abc import Callable
from dataclasses import Field
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mmcap.base.errors import MmcapError
from mmcap.config.decoding import as_parameter, flag, option_fields, spell_out

Run = Annotated[Path, Argument(help="A folder made by `mmcap train`, or a shipped model's name.")]
Runs = Annotated[
    list[Path],
    Argument(metavar="RUN...", help="A run's folder or a shipped name. Several form an ensemble."),
]
Lang = Annotated[str | None, Option(help="The language to write, of those that the run knows.")]
Without = Annotated[str | None, Option(help="Withhold an input of a translator: image or source.")]
Split = Annotated[str, Option(help="train, val, test, or another split of the data set.")]
Data = Annotated[Path, Option(help="A data set made by `mmcap prepare`.")]
OtherData = Annotated[Path | None, Option(help="A data set other than the one trained on.")]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Config keys, as in model.hidden=512."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Checkpoint = Annotated[str, Option(help="The weights to use: best, last or an epoch.")]
Tokenizer = Annotated[
    str | None, Option(help="ptb, unicode, char or none. The default suits the language.")
]
Intervals = Annotated[bool, Option("--intervals", help="Add 95% bootstrap intervals.")]
Encoding = Annotated[
    str | None, Option(help="The encoding of files that are not Unicode, such as cp1250.")
]
Shard = Annotated[
    str | None, Option(metavar="K/N", help="Do only part K of N, with K from 1 to N.")
]
Metrics = Annotated[str | None, Option(help="Metrics with commas, as in bleu4,cider,meteor.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Lowercase = Annotated[bool, Option("--lowercase", help="Ignore case in sacreBLEU and chrF.")]
Idf = Annotated[Path | None, Option(help="A data set whose training split weighs CIDEr's n-grams.")]
Paraphrases = Annotated[Path | None, Option(help="A paraphrase table for METEOR.")]
Siglip = Annotated[str | None, Option(help="SigLIP's name on the hub, or a folder with it.")]
PerImage = Annotated[Path | None, Option(help="Write each image's scores to this JSON file.")]


def integers(text: str | None, option: str) -> list[int] | None:
    try:
        return None if text is None else [int(number) for number in text.split(",")]
    except ValueError as error:
        raise MmcapError(
            f"{option} takes integers with commas, as in 1,2,3, not {text!r}."
        ) from error


def _as_flag(option: Field) -> Parameter:
    parameter = as_parameter(option)
    described = Option(flag(option.name), help=option.metadata["help"], rich_help_panel="Decoding")
    return parameter.replace(annotation=Annotated[parameter.annotation, described])


def decoding(*leave_out: str) -> Callable[[Any], Any]:
    """Give a command the decoding options, except those named, which it takes as `**decoding`."""
    return lambda command: spell_out(command, map(_as_flag, option_fields(leave_out)))
