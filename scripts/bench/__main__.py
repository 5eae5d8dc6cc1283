"""Time training at the paper's size against the PyTorch peer and the machine's GEMM rate."""

import argparse
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import torch
from tabulate import tabulate

from bench import peer, workload
from mmcap.config_files import load_config
from mmcap.console import note
from mmcap.data.store import Dataset
from mmcap.runs.checkpoints import Progress
from mmcap.runs.run import Run
from mmcap.training import setup
from mmcap.training.epoch import train_epoch
from mmcap.training.feed import Feed
from mmcap.training.step import initial_state

Epoch = Callable[[], tuple[int, float]]  # trains, and returns its tokens and their mean loss


def our_epoch(run: Run, data: Dataset) -> Epoch:
    """The loop of `mmcap train`, input pipeline included."""
    feed, history = Feed(run, data.split("train")), []
    state = initial_state(run.model, run.config.train, run.config.seed)

    def epoch() -> tuple[int, float]:
        nonlocal state
        state, done = train_epoch(run, feed, state, Progress(history))
        history.append({"train_loss": done.loss / done.tokens})
        return done.tokens, done.loss / done.tokens

    return epoch


def peer_epoch(run: Run, data: Dataset) -> Epoch:
    split = data.split("train")
    captions = [run.vocabulary.encode(texts[0]) for texts in split.captions(run.config.language)]
    features = split.arrays["image"][split.rows]
    return peer.Trainer(run.config, len(run.vocabulary), captions, features).epoch


def gemm_rate() -> float:
    """XLA's rate on a large square float32 matmul, in FLOP/s."""
    size, repeats = (2048 if jax.default_backend() == "cpu" else 8192), 5
    matrix = jax.random.normal(jax.random.key(0), (size, size))
    jnp.dot(matrix, matrix).block_until_ready()
    start = time.perf_counter()
    for _ in range(repeats):
        jnp.dot(matrix, matrix).block_until_ready()
    return repeats * 2 * size**3 / (time.perf_counter() - start)


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def measure(folder: Path, captions: int, rounds: int) -> dict[str, Any]:
    data = Dataset(workload.prepare(folder, captions))
    config = setup.resolve(load_config("elliott/mlm", ["data.min_count=1"]), data)
    run = setup.create(folder / "run", config, data, None)
    if (jax.default_backend() == "cpu") != (peer.DEVICE.type == "cpu"):
        raise SystemExit("error: only one of JAX and PyTorch sees a GPU. Install matching builds.")
    sides = {"mmcap": our_epoch(run, data), "pytorch": peer_epoch(run, data)}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    gemm, losses = [], {}
    for number in range(rounds + 1):  # round 0 compiles and warms up
        for name in sorted(sides, reverse=bool(number % 2)):
            start = time.perf_counter()
            tokens, losses[name] = sides[name]()
            rates[name].append(tokens / (time.perf_counter() - start))
            note(f"round {number}: {name} {rates[name][-1]:,.0f} tokens/s")
        gemm.append(gemm_rate())
    hidden, peak = config.model.hidden, statistics.median(gemm[1:])
    useful = 6 * (hidden * len(run.vocabulary) + 8 * hidden**2)
    ratios = [ours / theirs for ours, theirs in zip(rates["mmcap"], rates["pytorch"], strict=True)]
    return {
        "hardware": hardware(),
        "versions": {"jax": jax.__version__, "torch": torch.__version__},
        "work": f"train elliott/mlm, V={len(run.vocabulary)}, {tokens} tokens a round",
        "rounds": rounds,
        "gemm_gflops": peak / 1e9,
        "sides": {
            name: {
                "tokens_per_second": spread(timed[1:]),
                "share_of_gemm": statistics.median(timed[1:]) * useful / peak,
                "last_loss": losses[name],
            }
            for name, timed in rates.items()
        },
        "ratio": spread(ratios[1:]),
    }


def table(result: dict[str, Any]) -> str:
    rows = [
        {
            "": name,
            "tokens/s": "{median:,.0f} ({min:,.0f} to {max:,.0f})".format(
                **side["tokens_per_second"]
            ),
            "share of GEMM": f"{side['share_of_gemm']:.0%}",
            "last loss": f"{side['last_loss']:.2f}",
        }
        for name, side in result["sides"].items()
    ]
    return "\n\n".join(
        [
            f"{result['work']}; {result['hardware']}; GEMM {result['gemm_gflops']:.0f} GFLOP/s",
            tabulate(rows, "keys", "github"),
            "mmcap / pytorch: {median:.2f} ({min:.2f} to {max:.2f})".format(**result["ratio"]),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds (default: 5)")
    parser.add_argument(
        "--captions", type=int, default=6000, help="captions a round (default: 6000)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    options = parser.parse_args()
    if min(options.rounds, options.captions) < 1:
        parser.error("--rounds and --captions must be at least 1")
    with TemporaryDirectory() as folder:
        result = measure(Path(folder), options.captions, options.rounds)
    print(json.dumps(result) if options.json else table(result))


main()
