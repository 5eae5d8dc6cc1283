"""Run `prepare`, or a few steps of `train`, and print the time and private memory that it took."""

import json
import re
import sys
import threading
import time
from itertools import islice
from pathlib import Path
from typing import Any

import mmcap
from bench import workload
from bench.works import MODELS

_STEPS = 24  # of each of two epochs, which are followed by whole validations and saves
_STREAMED = 1000  # batches


def _watch_memory(peak: list[int]) -> None:
    """Anonymous memory leaves out the mapped features, which the kernel can drop at will."""
    while True:
        status = Path("/proc/self/status").read_text()
        peak[0] = max(peak[0], 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
        time.sleep(0.02)


def _train(folder: Path, model: str, out: str) -> dict[str, Any]:
    from mmcap.data import feed
    from mmcap.training import dispatch

    make_steps, whole, feeds, steps = dispatch.make_steps, feed.Feed.__len__, [], []

    def timed_step(*arguments: Any) -> Any:
        def update(state: Any, settings: Any, batch: Any) -> Any:
            start, state = time.time(), make_steps(*arguments)(state, settings, batch)
            state.loss.block_until_ready()
            steps.append((arguments[3], start, time.time()))
            return state

        return update

    dispatch.make_steps, feed.Feed.__len__ = timed_step, lambda self: feeds.append(self) or _STEPS
    overrides = MODELS[model].settings(["train.max_epochs=2"])
    mmcap.train(MODELS[model].config, folder / "data", folder / out, overrides)
    feed.Feed.__len__ = whole
    start = time.time()
    streamed = sum(1 for _ in islice(feeds[0].epoch(3), _STREAMED))
    stream_seconds = (time.time() - start) / streamed
    shapes = [shape for shape, _, _ in steps]
    compiled = [step for n, step in enumerate(steps) if step[0] in shapes[:n]]
    return {
        "first_step_done": steps[0][2],
        "step_seconds": sum(end - start for _, start, end in compiled) / len(compiled),
        "stream_seconds": stream_seconds,
        "shapes": len(
            {tuple(shape) for plan in feeds[0]._plans.values() for shape in plan.epoch(0, 1)[1]}
        ),
    }


def main(folder: str, model: str, out: str) -> None:
    peak, start, found = [0], time.time(), {}
    threading.Thread(target=_watch_memory, args=(peak,), daemon=True).start()
    if out == "data":
        workload.prepare(Path(folder), MODELS[model])
    else:
        found = _train(Path(folder), model, out)
    print(json.dumps(found | {"seconds": time.time() - start, "private_bytes": peak[0]}))


main(*sys.argv[1:])
