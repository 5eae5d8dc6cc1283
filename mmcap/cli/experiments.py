"""The commands that train and compare models, and those that try an installation."""

import json as json_module
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mmcap
from mmcap.cli import options as shared
from mmcap.cli.options import REQUIRED, argument, option, switch, takes
from mmcap.cli.output import print_scores
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import read_utf8

_SEEDS = "Those with the same NAME are seeds of one system."


@takes(out=option(Path, "Keep the data and the runs in this folder."))
def demo(out: Path | None) -> None:
    """Train and score two small models on generated scenes, with no download."""
    for model in mmcap.demo(out):
        print(f"\n{model['config']}, in {model['lang']}")
        print_scores({key: model["scores"][key] for key in ("bleu4", "cider", "perplexity")})
        for sample in model["samples"]:
            print(f"{sample['image_id']} shows: {sample['reference']}")
            print(f"{'the model says':>20}: {sample['caption']}")


@takes(
    config=argument(str, "A YAML file, or a shipped name such as elliott/mlm."),
    data=option(list[Path], "A data set made by `mmcap prepare`. May be repeated.", REQUIRED),
    out=option(Path, "The run folder. An existing run is resumed.", REQUIRED),
    overrides=shared.OVERRIDES,
    source_run=option(Path, "A finished run to use as the source model."),
    init=option(Path, "A run whose weights a new run starts from."),
    checkpoint=shared.CHECKPOINT,
)
def train(overrides: list[str] | None, **given: Any) -> None:
    """Train a model, or resume its run."""
    best = mmcap.train(overrides=overrides or (), **given)
    print_scores({key: best[key] for key in ("epoch", "val_bleu4", "val_perplexity")})


@takes(
    study=argument(str, "A YAML file, or a shipped name such as studies/elliott."),
    data=option(Path, "A data set made by `mmcap prepare`.", REQUIRED),
    out=option(Path, "The study's folder. An existing study is resumed.", REQUIRED),
    overrides=shared.OVERRIDES,
    seeds=option(str, "Seeds in place of the study's, as in 0,1,2."),
    together=switch(
        "--together/--in-turn", "Train seeds in one program. Default: on a GPU or TPU.", None
    ),
    overwrite=switch("--overwrite", "Replace tables in --out that this study did not write."),
)
def ablate(out: Path, overrides: list[str] | None, seeds: str | None, **given: Any) -> None:
    """Train and score a grid of configs and seeds, and write its tables."""
    chosen = shared.integers(seeds, "--seeds")
    mmcap.ablate(out=out, overrides=overrides or (), seeds=chosen, **given)
    print(read_utf8(out / "results.md"), end="")


@takes(
    results=argument(list[str], f"Files of captions. {_SEEDS}", metavar="[NAME=]FILE..."),
    baseline=option(list[str], "A system to test against (repeatable). Default: the first."),
    **shared.AGAINST_REFERENCES,
    out=option(Path, "A folder for the tables, as Markdown, LaTeX and CSV."),
    overwrite=shared.OVERWRITE,
    json=switch("--json", "Print the rows of results.csv as JSON."),
)
def compare(out: Path | None, json: bool, metrics: str | None, **given: Any) -> None:
    """Compare any systems' captions in a table, with tests of significance."""
    with TemporaryDirectory() as temporary:
        folder = out or Path(temporary)
        rows = mmcap.compare(out=folder, metrics=metrics, **given)
        print(json_module.dumps(rows) if json else read_utf8(folder / "results.md").rstrip())
    failed = dict.fromkeys(row["metric"] for row in rows if row["mean"] is None)
    if failed and metrics is not None:
        raise MmcapError(f"{some(failed)} failed. The warnings above give the cause.")


@takes(
    runs=argument(
        list[str],
        f"Runs, shipped names, studies or files of captions. {_SEEDS}",
        metavar="[NAME=]PATH...",
    ),
    out=option(Path, "The HTML file to write.", REQUIRED),
    split=shared.SPLIT._replace(default="val"),
    data=shared.OTHER_DATA,
    references=option(list[Path], "The references of files of captions alone (repeatable)."),
    **shared.READING_TEXT,
    **shared.RESULTS_COLUMNS,
    **shared.CAPTION_COLUMNS,
    images=option(Path, "The folder with the photographs."),
    lang=shared.LANG,
    baseline=option(str, "The system to compare with. Default: the first."),
    **shared.METRICS,
    sentence_metric=option(str, "Ranks single captions.", "cider"),
    beam=option(int, "The beam width. Default: each run's."),
    seed=option(int, "Picks the images that are shown.", 0, min=0),
    assets=option(Path, "A folder for the figures (SVG, PDF) and tables (CSV, LaTeX)."),
    checkpoint=shared.CHECKPOINT,
    overwrite=shared.OVERWRITE,
)
def report(out: Path, **given: Any) -> None:
    """Write one self-contained page with scores, curves, examples and attention."""
    mmcap.report(out=out, **given)
    print(f"wrote {out}")


def _print(facts: dict[str, Any]) -> None:
    print("versions:", ", ".join(f"{name} {x}" for name, x in facts["versions"].items()))
    kinds = Counter(device["kind"] for device in facts["devices"])
    print("devices:", ", ".join(f"{count} × {kind}" for kind, count in kinds.items()))
    print("hosts:", facts["hosts"])
    print("Java:", facts["java"] or "none")
    cache = facts["cache"] or {"folder": "off", "programs": None}
    size = ""
    if cache["programs"] is not None:
        size = f" ({cache['programs']:,} programs, {cache['bytes'] / 1e6:,.0f} MB)"
    print(f"compilation cache: {cache['folder']}{size}")
    for check in facts["checks"]:
        verdict = "ok" if check["passed"] else "FAILED"
        print("{name}: {}; error {error:.0e}, allowed {tolerance:.0e}".format(verdict, **check))


@takes(numerics=option(bool, "Check the devices' arithmetic.", True), json=shared.JSON)
def doctor(numerics: bool, json: bool) -> None:
    """Show the versions, devices, Java and cache, and check the devices against the CPU."""
    facts = mmcap.doctor(numerics=numerics)
    if json:
        print(json_module.dumps(facts))
    else:
        _print(facts)
    for warning in facts["warnings"]:
        warn(warning)
    if failed := [check["name"] for check in facts["checks"] if not check["passed"]]:
        raise MmcapError(
            f"the devices disagree with the CPU on: {some(failed)}. Do not trust their results. "
            "Update JAX and the driver, or set JAX_PLATFORMS=cpu."
        )
