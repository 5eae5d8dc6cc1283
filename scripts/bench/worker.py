"""One side of one work in a process of its own, which does a round for each line that it reads."""

import json
import os
import resource
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from bench import commands
from bench.works import MODELS, WORKS

# What mmcap tells glibc for itself. It speeds up PyTorch too.
_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_MODULES = {"pytorch": "bench.peer", "ctranslate2": "bench.ctranslate", "llama.cpp": "bench.llama"}


class Worker:
    def __init__(self, side: str, work: str, folder: Path, overrides: list[str]) -> None:
        self._side = side
        self._process = subprocess.Popen(
            [sys.executable, "-m", "bench.worker", side, work, folder, *overrides],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=(_MALLOC if side.startswith(tuple(_MODULES)) else {}) | dict(os.environ),
        )

    def ask(self, request: str) -> dict[str, Any]:
        print(request, file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"error: the side {self._side} failed; its error is above.")
        return json.loads(reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def main(side: str, name: str, folder: str, *overrides: str) -> None:
    work, module = WORKS[name], import_module(_MODULES.get(side.partition("-")[0], "bench.ours"))
    config, job = work.config(list(overrides)), None
    for request in map(str.strip, sys.stdin):
        if request == "open" and work.command:
            job, reply = commands.command(side, work, list(overrides), Path(folder)), {}
        elif request == "open":
            job, reply = getattr(module, work.kind)(side, work, config, Path(folder)), {}
        elif request == "write networks":
            import_module("bench.peer.extract").write_networks(Path(folder))
            reply = {}
        elif request == "train briefly":
            module.train_briefly(config, Path(folder))
            reply = {}
        elif request == "train really":
            module.train_really(Path(folder), *MODELS[work.model].real)
            reply = {}
        elif request.startswith("fetch "):
            module.fetch(request.removeprefix("fetch "), work, Path(folder))
            reply = {}
        elif request == "convert":
            module.convert(Path(folder))
            reply = {}
        elif request == "close":
            module.close()
            reply = {}
        elif request == "about":
            in_child = work.command or side == "llama.cpp"
            whose = resource.RUSAGE_CHILDREN if in_child else resource.RUSAGE_SELF
            peak = resource.getrusage(whose).ru_maxrss
            reply = module.about() | {
                "host_bytes": peak * (1 if sys.platform == "darwin" else 1024)
            }
        else:
            start = time.perf_counter()
            count, outcome = module.gemm() if request == "gemm" else job()
            reply = {"count": count, "seconds": time.perf_counter() - start, "outcome": outcome}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
