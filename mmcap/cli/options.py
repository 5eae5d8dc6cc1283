"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
Beam = Annotated[int | None, Option(min=1, help="Beam width; 1 is greedy. Default: the run's.")]
LengthPenalty = Annotated[
    float | None, Option(min=0, help="Rank by log-probability / length to this power.")
]
NoRepeat = Annotated[int | None, Option(min=0, help="Never repeat an n-gram of this many tokens.")]
Temperature = Annotated[float | None, Option(help="Sample at this temperature, and do not search.")]
TopK = Annotated[int | None, Option(min=1, help="Sample from this many likeliest tokens.")]
Seed = Annotated[int | None, Option(min=0, help="Sample with this seed. Default: 0.")]
BatchSize = Annotated[int | None, Option(min=1, help="Images decoded at once.")]
Metrics = Annotated[str | None, Option(help="Metrics with commas, as in bleu4,cider,meteor.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Lowercase = Annotated[bool, Option("--lowercase", help="Ignore case in sacreBLEU and chrF.")]
Idf = Annotated[Path | None, Option(help="A data set whose training split weighs CIDEr's n-grams.")]
Paraphrases = Annotated[Path | None, Option(help="A paraphrase table for METEOR.")]
PerImage = Annotated[Path | None, Option(help="Write each image's scores to this JSON file.")]
