"""Waiting time, memory and the stream's rate on generated sets, up to COCO's size. Linux only."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tabulate import tabulate

from bench import workload
from bench.works import MODELS

_SETS = {
    "Flickr8k's": ("mlm", {"train": 6000, "val": 1000, "test": 1000}),
    "a tenth of COCO's": ("mat", {"train": 11329, "val": 500, "test": 500}),
    "COCO's": ("mat", {"train": 113287, "val": 5000, "test": 5000}),
}


def _probe(folder: Path, model: str, out: str) -> dict[str, Any]:
    start = time.time()
    printed = subprocess.check_output([sys.executable, "-m", "bench.probe", folder, model, out])
    return json.loads(printed) | {"start": start}


def _measure(model: str, sizes: dict[str, int]) -> dict[str, str]:
    with TemporaryDirectory() as name:
        workload.write(folder := Path(name), MODELS[model], sizes, references=5)
        prepared, trained = _probe(folder, model, "data"), _probe(folder, model, "run")
        if model == "mlm":  # again, now that its programs are in the cache
            trained = _probe(folder, model, "warm")
    images = sum(sizes.values())
    return {
        "Model": MODELS[model].config,
        "Images": f"{images:,}",
        "prepare, an image": f"{1e6 * prepared['seconds'] / images:.0f} µs",
        "prepare, private memory": f"{prepared['private_bytes'] / 1e9:.2f} GB",
        "train, private memory": f"{trained['private_bytes'] / 1e9:.2f} GB",
        "First step done after": f"{trained['first_step_done'] - trained['start']:.1f} s",
        "Training shapes": str(trained["shapes"]),
        "A step": f"{1e3 * trained['step_seconds']:.0f} ms",
        "The stream alone, a batch": f"{1e3 * trained['stream_seconds']:.1f} ms",
    }


def table() -> str:
    columns = [_measure(*arguments) for arguments in _SETS.values()]
    rows = [[key, *(column[key] for column in columns)] for key in columns[0]]
    return tabulate(rows, ["Size", *_SETS], "github", disable_numparse=True)
