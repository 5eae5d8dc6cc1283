"""The epoch loop: train, validate, save."""

import math
import time
from typing import Any

import numpy as np

from mmcap.console import note, progress_bar
from mmcap.data.store import Dataset
from mmcap.errors import MmcapError
from mmcap.evaluation.validation import Validation
from mmcap.runs.checkpoints import History, best_epoch
from mmcap.runs.run import Run, Trained
from mmcap.training import schedule
from mmcap.training.feed import Feed
from mmcap.training.step import Settings, TrainState, initial_state, make_step, start_epoch


def train_epoch(
    run: Run, feed: Feed, state: TrainState, history: History
) -> tuple[TrainState, dict[str, Any]]:
    """Train the epoch that follows `history`, and return its training metrics."""
    config, epoch = run.config, len(history) + 1
    update = make_step(run.model, config.train)
    rate = schedule.learning_rate(config.train, history)
    settings = Settings(np.uint32(config.seed), np.float32(rate))
    tokens, start = 0, time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task(f"epoch {epoch}/{config.train.max_epochs}", total=len(feed), rate="")
        for batch in feed.epoch(epoch):
            state = update(state, settings, batch)
            tokens += int(np.count_nonzero(batch["weights"]))
            speed = tokens / (time.perf_counter() - start)
            bar.update(task, advance=1, rate=f"{speed:,.0f} tokens/s")
        loss = float(state.loss) / tokens
    line = {
        "epoch": epoch,
        "step": int(state.step),
        "learning_rate": rate,
        "train_loss": loss,
        "train_tokens": tokens,
        "train_seconds": round(time.perf_counter() - start, 3),
    }
    return start_epoch(state.params, state.optimizer, int(state.step)), line


def _resume(run: Run, history: History) -> TrainState:
    state = initial_state(run.model, run.config.train, run.config.seed)
    if not history:
        return state
    note(f"resuming {run.path} after epoch {len(history)}")
    step = history[-1]["step"]
    optimizer = run.checkpoints.optimizer(step, like=state.optimizer)
    return start_epoch(run.checkpoints.params(step), optimizer, step)


def _report(run: Run, line: dict[str, Any]) -> None:
    scores = ", ".join(
        f"{key[4:]} {value:.2f}"
        for key, value in line.items()
        if key.startswith("val_") and key != "val_seconds"
    )
    note(
        f"epoch {line['epoch']}: loss {line['train_loss']:.3f}, "
        f"{line['train_tokens'] / line['train_seconds']:,.0f} tokens/s; "
        f"validation {scores}{' (best)' if line['best'] else ''}"
    )
    if run.config.train.tensorboard:
        from tensorboardX import SummaryWriter

        with SummaryWriter(
            str(run.path / "tensorboard"), filename_suffix=f".{line['epoch']}"
        ) as writer:
            for key in line.keys() - {"epoch", "best"}:
                writer.add_scalar(key, line[key], line["epoch"])


def _check_finite(run: Run, epoch: int, value: float) -> None:
    if not math.isfinite(value):
        raise MmcapError(
            f"training diverged in epoch {epoch}; {run.path} keeps the epochs before it. "
            "Start a new run with a lower train.learning_rate, or with train.clip_norm."
        )


def fit(run: Run, data: Dataset) -> History:
    """Train from the latest checkpoint until the stopping rule holds."""
    config, history = run.config.train, run.checkpoints.history()
    run.write_metrics(history)
    if not schedule.is_finished(config, history):
        feed, validation = Feed(run, data.split("train")), Validation(run, data.split("val"))
        state = _resume(run, history)
        while not schedule.is_finished(config, history):
            state, line = train_epoch(run, feed, state, history)
            _check_finite(run, line["epoch"], line["train_loss"])
            line |= validation.measure(Trained(run, state.params))
            _check_finite(run, line["epoch"], line["val_perplexity"])
            line["best"] = schedule.improves(config.select, line, history)
            history.append(line)
            run.checkpoints.save(state.params, state.optimizer, history)
            run.write_metrics(history)
            _report(run, line)
    note(f"{run.path} is finished: epoch {best_epoch(history)['epoch']} of {len(history)} is best")
    return history
