"""The epoch loop: train, validate, save."""

import math
from typing import Any

from mmcap.console import note
from mmcap.data.store import Dataset
from mmcap.errors import MmcapError
from mmcap.evaluation.validation import Validation
from mmcap.runs.checkpoints import History, best_epoch
from mmcap.runs.run import Run, Trained
from mmcap.training import schedule
from mmcap.training.epoch import train_epoch
from mmcap.training.feed import Feed
from mmcap.training.step import TrainState, initial_state, start_epoch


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
        note(f"{run.path}: writes {run.config.language}, with {len(run.vocabulary):,} tokens")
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
