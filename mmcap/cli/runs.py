"""The commands that use or copy a run."""

import json as json_module
from pathlib import Path
from typing import Any

import mmcap
from mmcap.cli import options as shared
from mmcap.cli.options import REQUIRED, argument, option, switch, takes
from mmcap.cli.output import print_arrays, print_score_rows, print_scores
from mmcap.io.console import warn
from mmcap.io.errors import some

_SPREAD = "{mean:.1f} ({min} to {max})"


def _with_widths(inputs: dict[str, int]) -> str:
    return ", ".join(f"{name} ({width:,})" for name, width in inputs.items())


def _best_epoch(line: dict[str, Any]) -> str:
    cider = f" and CIDEr {line['val_cider']:.2f}" if "val_cider" in line else ""
    return f"; the best is {line['epoch']}, with validation BLEU-4 {line['val_bleu4']:.2f}{cider}"


def _print_run(run: dict[str, Any]) -> None:
    config, reads = run["config"], _with_widths(run["inputs"]) or "nothing"
    print(f"model: {config['model.kind']}, {run['parameters']:,} parameters")
    if "base" in run:
        print(f"they adapt {run['base']}")
    print(f"reads {reads}; writes {'; '.join(run['tasks']) or config['data.target']}")
    if run.get("source_inputs"):
        print(f"its source model also reads {_with_widths(run['source_inputs'])}")
    print("vocabulary:", ", ".join(f"{lang} {n:,} words" for lang, n in run["words"].items()))
    print(f"epochs: {run['epochs']}{_best_epoch(run['best']) if run['best'] else ''}")
    if kept := run["kept_epochs"] or run["weights_from"]:
        print(f"it has the weights of the epochs {some(kept, 20)}")


def _print_split(name: str, split: dict[str, Any], known: str) -> None:
    print(f"{name}: {split['images']:,} images")
    for lang, own in split["languages"].items():
        covered = "" if own["coverage"] is None else f"; {own['coverage']:.1f}% {known}"
        lengths = _SPREAD.format(**own["words_per_caption"])
        print(
            f"  {lang}: {own['captions']:,} captions of {lengths} words, "
            f"{own['distinct_words']:,} distinct{covered}"
        )
    if objects := split.get("objects"):
        print(f"  objects: {_SPREAD.format(**objects)}; {objects['images_without']:,} have none")


@takes(
    path=argument(Path, "A data set or a run."),
    data=shared.OTHER_DATA,
    against=option(Path, "Another data set, to check for shared images and sentences."),
    checkpoint=shared.CHECKPOINT,
    json=shared.JSON,
)
def inspect(json: bool, **given: Any) -> None:
    """Show sizes, lengths, vocabulary coverage, objects, and what could spoil a score."""
    facts = mmcap.inspect(**given)
    if json:
        print(json_module.dumps(facts))
        return
    if "run" in facts:
        _print_run(facts["run"])
    if "splits" in facts:
        known = "in the run's vocabulary" if "run" in facts else "in the default word vocabulary"
        for name, split in facts["splits"].items():
            _print_split(name, split, known)
        print_arrays(facts["arrays"], facts["origin"])
        if not facts["overlaps"]:
            print("no image is in two splits")
    for warning in facts["warnings"]:
        warn(warning)


@takes(
    run=shared.RUNS,
    **shared.ON_A_SPLIT,
    out=option(Path, "The file to write: .json (COCO results), .jsonl, .csv or .txt.", REQUIRED),
    sources=option(Path, "New source sentences, a line an image."),
    encoding=shared.ENCODING,
    checkpoint=shared.CHECKPOINT,
    overwrite=shared.OVERWRITE,
    **shared.decoding(),
)
def generate(out: Path, **given: Any) -> None:
    """Write a run's captions for a split."""
    results = mmcap.generate(out=out, **given)
    print(f"wrote {len(results):,} captions to {out}")


@takes(
    run=shared.RUNS,
    **shared.ON_A_SPLIT,
    shuffle=option(str, "A control: give each image another's image or source."),
    mask_source=option(float, "A control: hide this share of the source words."),
    **shared.SCORING,
    out=option(Path, "Also write the captions here."),
    per_image=shared.PER_IMAGE,
    checkpoint=option(
        str, "The weights to use: best, last, an epoch, or all for a row each.", "best"
    ),
    overwrite=shared.OVERWRITE,
    json=shared.JSON,
    **shared.decoding("output"),
)
def evaluate(json: bool, metrics: str | None, **given: Any) -> None:
    """Caption a split with a run, and score it."""
    scores = mmcap.evaluate(metrics=metrics, **given)
    show = print_score_rows if isinstance(scores, list) else print_scores
    show(scores, json, required=metrics is not None)


@takes(
    run=shared.RUN,
    captions=argument(Path, "COCO results JSON, or text with a line an image."),
    **shared.ON_A_SPLIT,
    out=option(Path, "The JSON file to write.", REQUIRED),
    **shared.READING_TEXT,
    **shared.RESULTS_COLUMNS,
    checkpoint=shared.CHECKPOINT,
    overwrite=shared.OVERWRITE,
)
def logprob(out: Path, **given: Any) -> None:
    """Write the log-probability of given captions, for each token and each sentence."""
    results = mmcap.logprob(out=out, **given)
    print(f"wrote the log-probabilities of {len(results):,} captions to {out}")


@takes(
    run=shared.RUN,
    out=shared.OUT_FOLDER,
    last=option(int, "Average this many of the last epochs."),
    epochs=option(str, "Or average these, as in 7,9,10. Default: all that were kept."),
)
def average(out: Path, epochs: str | None, **given: Any) -> None:
    """Make a run whose weights are the mean of several checkpoints."""
    averaged = mmcap.average(out=out, epochs=shared.integers(epochs, "--epochs"), **given)
    print(f"wrote {out}, the mean of the epochs {some(averaged['epochs'], 20)}")


@takes(
    run=shared.RUN,
    data=option(list[Path], "A data set from `mmcap embed`. May be repeated.", REQUIRED),
    out=shared.OUT_FOLDER,
    checkpoint=shared.CHECKPOINT,
    forget=switch("--forget", "Drop the captions that it remembers already."),
)
def remember(out: Path, **given: Any) -> None:
    """Give a model that learnt from captions a memory of them, which improves its captions."""
    done = mmcap.remember(out=out, **given)
    print(f"wrote {out}, which remembers {done['captions']:,} captions")


@takes(run=shared.RUN, out=shared.OUT_FOLDER, checkpoint=shared.CHECKPOINT)
def pack(out: Path, **given: Any) -> None:
    """Write a small copy of a run that others can load."""
    packed = mmcap.pack(out=out, **given)
    print(f"wrote {out}, {packed['bytes'] / 1e6:.1f} MB")


@takes(run=shared.RUN, out=shared.OUT_FOLDER, checkpoint=shared.CHECKPOINT)
def merge(out: Path, **given: Any) -> None:
    """Write a fine-tuned SmolVLM or T5 as a folder that transformers loads."""
    mmcap.merge(out=out, **given)
    print(f"wrote {out}")


@takes(
    run=shared.RUN,
    out=shared.OUT_FOLDER,
    lang=shared.LANG,
    without=shared.WITHOUT,
    checkpoint=shared.CHECKPOINT,
    scores=switch("--scores", "Return each caption's score too."),
    **shared.decoding("sampling", "output", "batch"),
)
def export(out: Path, **given: Any) -> None:
    """Write a run's whole search as an artifact that JAX alone can run."""
    description = mmcap.export(out=out, **given)
    print(f"wrote {out}/search.jax, which takes")
    for name, array in description["inputs"].items():
        print(f"  {name}: {array['dtype']}[{', '.join(array['shape'])}]")
