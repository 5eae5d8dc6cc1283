"""Declaring a command's arguments and options, and those that several commands share.

Each has the name of the public function's parameter, so a command passes them on as they are.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from typer import Argument, Option

from mmcap.config.decoding import as_parameter, flag, option_fields
from mmcap.io.errors import MmcapError

F = TypeVar("F", bound=Callable[..., None])

REQUIRED: Any = Parameter.empty


class Declared(NamedTuple):
    annotation: Any
    default: Any


def argument(kind: Any, help: str, default: Any = REQUIRED, **more: Any) -> Declared:
    return Declared(Annotated[kind, Argument(help=help, **more)], default)


def option(kind: Any, help: str, default: Any = None, **more: Any) -> Declared:
    kind = kind | None if default is None else kind
    return Declared(Annotated[kind, Option(help=help, **more)], default)


def switch(name: str, help: str, default: bool | None = False) -> Declared:
    return Declared(Annotated[bool | None, Option(name, help=help)], default)


def _column(help: str) -> Declared:
    return option(str, help, metavar="COLUMN", rich_help_panel="Tables")


def decoding(*leave_out: str) -> dict[str, Declared]:
    """The decoding options, except the named options and groups."""
    declared = {}
    for field in option_fields(leave_out):
        parameter = as_parameter(field)
        name = flag(field.name)
        if parameter.annotation == bool | None:  # a run may have turned it on
            name += f"/{flag(f'no_{field.name}')}"
        info = Option(name, help=field.metadata["help"], rich_help_panel="Decoding")
        declared[field.name] = Declared(Annotated[parameter.annotation, info], parameter.default)
    return declared


def takes(**declared: Declared) -> Callable[[F], F]:
    """Give a command these parameters, which it receives as keyword arguments."""

    def declare(command: F) -> F:
        command.__signature__ = Signature(  # type: ignore[attr-defined]
            [
                Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
                for name, (annotation, default) in declared.items()
            ]
        )
        command.__annotations__ = {name: one.annotation for name, one in declared.items()}
        return command

    return declare


def integers(text: str | None, name: str) -> list[int] | None:
    try:
        return None if text is None else [int(number) for number in text.split(",")]
    except ValueError as error:
        raise MmcapError(
            f"{name} takes integers with commas, as in 1,2,3, not {text!r}."
        ) from error


RUN = argument(Path, "A folder made by `mmcap train`, or a shipped model's name.")
RUNS = argument(list[Path], "A run or a shipped name. Several form an ensemble.", metavar="RUN...")
OVERRIDES = argument(
    list[str] | None, "Config keys, as in model.hidden=512.", None, metavar="[KEY=VALUE]..."
)
SPLIT = option(str, "train, val, test, or another split of the data set.", REQUIRED)
OUT_FOLDER = option(Path, "The folder to write.", REQUIRED)
OTHER_DATA = option(Path, "A data set other than the one trained on.")
LANG = option(str, "The language to write, of those that the run knows.")
WITHOUT = option(str, "Withhold an input of a translator: image or source.")
CHECKPOINT = option(str, "The weights to use: best, last or an epoch.", "best")
ENCODING = option(str, "The encoding of files that are not Unicode, such as cp1250.")
SHARD = option(str, "Do only part K of N, with K from 1 to N.", metavar="K/N")
SIGLIP = option(str, "SigLIP's name on the hub, or a folder with it.")
BASE = option(Path, "A folder with the pretrained model that the adapters change.")
PER_IMAGE = option(Path, "Write each image's scores to this JSON file.")
INTERVALS = switch("--intervals", "Add 95% bootstrap intervals.")
OVERWRITE = switch("--overwrite", "Replace an existing output.")
JSON = switch("--json", "Print one JSON value.")

ON_A_SPLIT = {"split": SPLIT, "data": OTHER_DATA, "lang": LANG, "without": WITHOUT}
READING_TEXT = {
    "encoding": ENCODING,
    "as_is": switch("--as-is", "Take text as it is, even if it has fields, ids or markers."),
}
RESULTS_COLUMNS = {
    "results_column": _column("The results' column with the captions to score."),
    "results_image_column": _column("The results' column of images, or none."),
}
CAPTION_COLUMNS = {
    "image_column": _column(
        "The column of images: a heading, a position from 1, a dotted path, or none."
    ),
    "caption_column": _column("The column of captions, or several with commas."),
    "language_column": _column("The column of languages."),
    "split_column": _column("The column of splits."),
}
CORPORA = {
    "task": option(int, "Multi30K's task.", min=1, max=2),
    "all_clauses": switch("--all-clauses", "Keep IAPR-TC12's whole description."),
}
METRICS = {
    "metrics": option(str, "Metrics with commas, as in bleu4,cider,meteor."),
    "tokenizer": option(str, "ptb, unicode, char or none. The default suits the language."),
    "intervals": INTERVALS,
}
SCORING = METRICS | {
    "lowercase": switch("--lowercase", "Ignore case in sacreBLEU and chrF."),
    "idf": option(Path, "A data set whose training split weighs CIDEr's n-grams."),
    "paraphrases": option(Path, "A paraphrase table for METEOR."),
    "instances": option(Path, "COCO's instance annotations, for chair_s and chair_i."),
}
AGAINST_REFERENCES = {
    "references": option(
        list[Path],
        "A data set, anything that prepare reads, or line-aligned text (repeatable).",
        REQUIRED,
    ),
    "lang": option(str, "The captions' language."),
    "split": option(str, "The references' split, if the results leave it open."),
    "format": option(str, "The references' format, as for prepare, or lines. Default: detected."),
    **READING_TEXT,
    **RESULTS_COLUMNS,
    **CAPTION_COLUMNS,
    **CORPORA,
    **SCORING,
}
