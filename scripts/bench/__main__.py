"""Time training, decoding and extraction against PyTorch and CTranslate2.

On a CPU, llama.cpp joins the work `smolvlm` if `llama-server` is on the PATH.
"""

import argparse
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from bench import published, real, report, scale, trained, workload
from bench.compare import compare
from bench.worker import Worker
from bench.works import MODELS, PRETRAINED, WORKS
from mmcap.io.writing import write_json


def _write_published(root: Path, name: str, options: argparse.Namespace) -> Path:
    model = WORKS[name].model
    if (folder := root / model).exists():
        return folder
    if model == "smolvlm":
        published.write_photographs(folder, options.photos, options.real)
    else:
        published.write_sentences(folder, options.sentences, options.real)
    with Worker("mmcap", name, folder, []) as fetcher:
        fetcher.ask(f"fetch {getattr(options, model)}")
    if model == "t5":
        with Worker("ctranslate2", name, folder, []) as converter:
            converter.ask("convert")
    return folder


def _write_workload(root: Path, name: str, options: argparse.Namespace) -> Path:
    """Return the folder with a work's inputs, which works of the same model share."""
    work, model = WORKS[name], MODELS[WORKS[name].model]
    if work.networks:
        if not (folder := root / "vision").exists():
            workload.write_photos(folder / "photos", options.photos)
            with Worker("pytorch", name, folder, []) as writer:
                writer.ask("write networks")
    elif (work.beam or work.command) and options.real:
        if not (folder := root / f"real-{work.model}").exists():
            real.prepare(folder, model, options.real)
    elif work.stubbed:
        if not (folder := root / name).exists():
            sizes = {"train": options.host_images, "val": 2}
            workload.write(folder, model, sizes, references=5, dtype=np.float16)
            workload.prepare(folder, model)
    elif not (folder := root / work.model).exists():
        more = 3 if work.model == "mlm" else 1  # since it is quicker than the others
        sizes = {"train": options.captions * more, "val": 2, "test": options.images * more**2}
        workload.write(folder, model, sizes)
        workload.prepare(folder, model)
    return folder


def _inputs(root: Path, name: str, options: argparse.Namespace) -> Path:
    work = WORKS[name]
    if work.model in PRETRAINED:
        return _write_published(root, name, options)
    folder = _write_workload(root, name, options)
    if work.beam and not (folder / trained.WEIGHTS).exists():
        with Worker("mmcap", name, folder, options.overrides) as trainer:
            trainer.ask("train really" if options.real else "train briefly")
    if work.command:  # the peer starts from the weights that this leaves
        with Worker("mmcap", work.model, folder, options.overrides) as starter:
            starter.ask("open")
    return folder


def measure(root: Path, options: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for name in options.works.split(","):
        work, folder = WORKS[name], _inputs(root, name, options)
        # The cache is empty, so that compiling is measured.
        with TemporaryDirectory() as cache, patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=cache):
            results[name] = compare(name, folder, options.rounds, options.overrides)
        if options.real and (work.beam or work.command or work.model in PRETRAINED):
            results[name]["title"] += ", real data"
    return {"processor": report.processor(), "rounds": options.rounds, "works": results}


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both sides")
    # These take long, or download a model.
    others = [
        x for x, own in WORKS.items() if own.stubbed or own.command or own.model in PRETRAINED
    ]
    usual = ",".join(name for name in WORKS if name not in others)
    parser.add_argument("--works", default=usual, help=f"there are also {', '.join(others)}")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds")
    parser.add_argument("--captions", type=int, default=2000, help="that MAT trains on in a round")
    parser.add_argument("--images", type=int, default=256, help="that MAT decodes in a round")
    parser.add_argument("--photos", type=int, default=32, help="that are read in a round")
    parser.add_argument("--sentences", type=int, default=1000, help="that T5 translates in a round")
    parser.add_argument("--smolvlm", default="smolvlm", help="a SmolVLM's name or folder")
    parser.add_argument("--t5", default="t5-small", help="a T5's name or folder")
    parser.add_argument("--host-images", type=int, default=113_287, help="that `host` trains on")
    parser.add_argument(
        "--real",
        type=Path,
        default=os.environ.get("MMCAP_DATA") or None,
        help="a folder with flickr8k/, multi30k/ and coco_small/, to decode real inputs",
    )
    parser.add_argument("--keep", type=Path, help="keep the data and weights here, or reuse them")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--out", type=Path, help="write the JSON here too")
    parser.add_argument("--scale", action="store_true", help=f"instead: {scale.__doc__}")
    options = parser.parse_args()
    if options.scale:
        print(scale.table())
        return
    for name in ("rounds", "captions", "images", "photos", "sentences", "host_images"):
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if len(set(works := options.works.split(",")) & WORKS.keys()) < len(works):
        parser.error(f"--works takes each of {', '.join(WORKS)} at most once")
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists")
    with TemporaryDirectory() as folder:
        result = measure(options.keep or Path(folder), options)
    if options.out:
        write_json(options.out, result)
    print(json.dumps(result) if options.json else report.table(result))


main()
