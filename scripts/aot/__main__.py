"""Compile the training step, searches and extractors for GPUs, and lower them for a TPU."""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aot.cards import CARDS
from aot.cases import MODELS, NETWORKS, PROGRAMS, Case, grid, widest_first
from aot.worker import run

Result = dict[str, Any]
_COLUMNS = ("Program", "Model", "Target", "Devices", "Precision", "Shapes", "Batch")
_FIGURES = ("Kernels", "Arguments, MB", "Scratch, MB", "Compiling, CPU s", "Result")


def _measure(case: Case, workers: dict[int, ProcessPoolExecutor]) -> Result:
    """A process has one number of devices, so each number gets a worker."""
    if case.devices not in workers:
        workers[case.devices] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    try:
        return workers[case.devices].submit(run, case).result()
    except BrokenProcessPool:
        del workers[case.devices]
        return {"faults": ["the compiler crashed"]}


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_result(case: Case, result: Result) -> None:
    verdict = "; ".join(result["faults"]) or ("compiles" if "kernels" in result else "lowers")
    figures = ["", "", "", ""]
    if "kernels" in result:
        megabytes = (f"{result[f'{x}_bytes'] / 1e6:,.0f}" for x in ("argument", "scratch"))
        figures = [f"{result['kernels']:,}", *megabytes, f"{result['cpu_seconds']:.0f}"]
    _print_row(*case[:-1], case.batch or "", *figures, verdict)


def _passed_before(path: Path | None) -> dict[Case, Result]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    latest = {Case(*map(one.get, Case._fields)): one for one in map(json.loads, lines)}
    return {case: result for case, result in latest.items() if not result["faults"]}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/compile", description=__doc__)
    choices = {
        "program": list(PROGRAMS),
        "model": [*MODELS, *NETWORKS],
        "precision": list(PROGRAMS["train"][1]),
    }
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    parser.add_argument(
        "--target", nargs="+", choices=[*CARDS, "tpu"], default=["h100", "a100", "tpu"]
    )
    parser.add_argument("--devices", nargs="+", type=int, choices=[1, 2, 4, 8], default=[1, 8])
    parser.add_argument(
        "--shapes", type=int, choices=[1, 2, 3, 4], default=1, help="of a training program"
    )
    parser.add_argument("--batch-size", type=int, help="in training, in place of the recipe's")
    parser.add_argument(
        "--out",
        type=Path,
        help="add each result to this JSON Lines file, and skip what passed there",
    )
    return parser.parse_args()


def main() -> None:
    options = _options()
    cases = [
        case
        for case in grid(options.target, options.devices, options.shapes, options.batch_size)
        if case.program in options.program
        and case.model in options.model
        and case.precision in options.precision
    ]
    if not cases:
        sys.exit("error: no case has such a program, model and precision.")
    if options.target != ["tpu"] and not find_spec("jax_cuda12_plugin"):
        sys.exit("error: compiling for a GPU needs JAX's CUDA plug-in. Run scripts/setup-compiler.")
    passed, failures = _passed_before(options.out), 0
    _print_row(*_COLUMNS, *_FIGURES)
    _print_row(*["---"] * len(_COLUMNS + _FIGURES))
    for case in cases:
        if case in passed:
            _print_result(case, passed[case])
    workers: dict[int, ProcessPoolExecutor] = {}
    for case in widest_first(cases, list(passed)):
        _print_result(case, result := _measure(case, workers))
        failures += bool(result["faults"])
        if options.out:
            with options.out.open("a") as file:
                print(json.dumps(case._asdict() | result), file=file)
    if failures:
        sys.exit(f"error: {failures} of {len(cases)} cases failed.")


if __name__ == "__main__":
    main()
