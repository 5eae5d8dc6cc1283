"""One pass over the training split."""

import time
from typing import Any

import numpy as np

from mmcap.console import progress_bar
from mmcap.runs.checkpoints import History
from mmcap.runs.run import Run
from mmcap.training import schedule
from mmcap.training.feed import Feed
from mmcap.training.step import Settings, TrainState, make_step, start_epoch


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
