"""Timing the sides of one work in turns."""

import math
import platform
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench.worker import Worker
from bench.works import MODELS, WORKS, Work
from mmcap.io.console import note

Rounds = list[dict[str, Any]]
_LOSS_TOLERANCE = 0.1
_UNITS = {
    "training": "tokens",
    "fine_tuning": "captions",
    "translating": "sentences",
    "feeding": "steps",
}


def _spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _rates(rounds: Rounds) -> list[float]:
    return [done["count"] / done["seconds"] for done in rounds[1:]]  # the first one compiles


def _summary(rounds: Rounds, ours: Rounds, about: dict[str, Any]) -> dict[str, Any]:
    usual, outcome = (
        statistics.median(done["seconds"] for done in rounds[1:]),
        rounds[-1]["outcome"],
    )
    ratios = [a / b for a, b in zip(_rates(ours), _rates(rounds), strict=True)]
    summary = about | {
        "per_second": _spread(_rates(rounds)),
        "mmcap_ratio": _spread(ratios),
        "compile_seconds": max(0, rounds[0]["seconds"] - usual),
        "first_seconds": rounds[0]["seconds"],
    }
    if outcome is None:
        return summary
    if isinstance(outcome, dict):
        vectors = (outcome["vector"], ours[-1]["outcome"]["vector"])
        return summary | {"correlation": statistics.correlation(*vectors)}
    if not isinstance(outcome, list):
        return summary | {"last_loss": outcome}
    return summary | {
        "words_per_caption": statistics.mean(len(text.split()) for text in outcome),
        "same_captions": statistics.mean(map(str.__eq__, outcome, ours[-1]["outcome"])),
    }


def _peers(work: Work, accelerator: str | None, precision: str) -> list[str]:
    if work.seeds > 1:
        return ["in-turn"]
    if work.stubbed:
        return ["streamed", "step-by-step"]
    if work.command and work.kind != "training":  # a plain script
        return ["pytorch"]
    if work.model in ("transformer", "t5"):
        return ["ctranslate2"]
    if work.shortlist or work.early_stopping:
        return ["exact"]
    if accelerator:
        return (
            ["pytorch", "pytorch-graphs"] if work.kind in ("training", "decoding") else ["pytorch"]
        )
    uses_mkl = platform.machine().lower() in ("x86_64", "amd64") and precision != "bfloat16"
    peers = ["pytorch", "pytorch-onednn"] if uses_mkl else ["pytorch"]
    return [*peers, "llama.cpp"] if work.with_llama_cpp else peers


def check_losses(name: str, losses: dict[str, float]) -> None:
    """All sides start from the same weights. Only their dropout and order of batches differ."""
    for side, loss in losses.items():
        if not math.isclose(loss, losses["mmcap"], rel_tol=_LOSS_TOLERANCE):
            raise SystemExit(
                f"error: in {name}, mmcap ends with a loss of {losses['mmcap']:.2f} and {side} "
                f"with {loss:.2f}, so they do not do the same work."
            )


def compare(name: str, folder: Path, rounds: int, overrides: list[str]) -> dict[str, Any]:
    work = WORKS[name]
    config = work.config(overrides)
    with ExitStack() as stack:
        workers = {"mmcap": stack.enter_context(Worker("mmcap", name, folder, overrides))}
        workers["mmcap"].ask("open")
        accelerator = workers["mmcap"].ask("about")["accelerator"]
        peers = _peers(work, accelerator, config.train.precision)
        for side in peers:
            workers[side] = stack.enter_context(Worker(side, name, folder, overrides))
            if side == "llama.cpp":
                with Worker(side, name, folder, overrides) as converter:
                    converter.ask("convert")
            workers[side].ask("open")
            if bool(workers[side].ask("about")["accelerator"]) != bool(accelerator):
                raise SystemExit("error: only one of JAX and PyTorch sees a GPU.")
        done: dict[str, Rounds] = {side: [] for side in workers}
        for number in range(rounds + 1):
            for side in sorted(workers, reverse=bool(number % 2)):
                done[side].append(last := workers[side].ask("round"))
                note(f"{name}, round {number}: {side} {last['count']:,} in {last['seconds']:.2f} s")
        if "llama.cpp" in workers:
            workers["llama.cpp"].ask("close")
        sides = {
            side: _summary(done[side], done["mmcap"], workers[side].ask("about")) for side in done
        }
        gemm = statistics.median(_rates([workers["mmcap"].ask("gemm") for _ in range(4)]))
    if "last_loss" in sides["mmcap"]:
        check_losses(name, {side: summary["last_loss"] for side, summary in sides.items()})
    if work.kind == "training" and not work.command:
        flop = MODELS[work.model].flop(config.model.hidden)
        for summary in sides.values():
            summary["share_of_gemm"] = summary["per_second"]["median"] * flop / gemm
    fastest = max(peers, key=lambda side: sides[side]["per_second"]["median"])
    return {
        "title": work.title,
        "unit": "commands" if work.command else _UNITS.get(work.kind, "images"),
        "per_round": done["mmcap"][0]["count"],
        "gemm_gflops": gemm / 1e9,
        "sides": sides,
        "ratio": sides[fastest]["mmcap_ratio"],
    }
