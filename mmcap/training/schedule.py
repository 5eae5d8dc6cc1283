"""The learning rate, the best epoch and when to stop, as pure functions of the epochs so far."""

import math
from typing import Any

from mmcap.config.keys import TrainConfig
from mmcap.metrics.registry import METRICS
from mmcap.runs.metadata import History, best_epoch, with_start


def learning_rate(config: TrainConfig, history: History) -> float:
    """Halve the rate after each epoch whose loss fell by less than the share `halve_below`."""
    rate, lowest = config.learning_rate, float("inf")
    if config.halve_below is None:
        return rate
    for line in history:
        if line["train_loss"] > lowest * (1 - config.halve_below):
            rate /= 2
        lowest = min(lowest, line["train_loss"])
    return rate


def rate_share(config: TrainConfig, step: int, steps_an_epoch: int) -> float:
    """Warm-up and decay: the share of the epoch's rate that update number `step`, from 0, takes."""
    if step < config.warmup_steps:
        return (step + 1) / config.warmup_steps
    done = (step - config.warmup_steps) / (config.max_epochs * steps_an_epoch - config.warmup_steps)
    return {
        "none": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "inverse_sqrt": math.sqrt(max(1, config.warmup_steps) / (step + 1)),
    }[config.decay]


def improves(metric: str, line: dict[str, Any], earlier: History) -> bool:
    """Whether the epoch beats all earlier ones and any starting weights. Perplexity breaks ties."""

    def merit(line: dict[str, Any]) -> tuple[float, float]:
        if metric == "perplexity":
            return 0, -line["val_perplexity"]
        sign = 1 if METRICS[metric].higher_is_better else -1
        return sign * line[f"val_{metric}"], -line["val_perplexity"]

    return all(merit(line) > merit(other) for other in with_start([*earlier, line])[:-1])


def is_finished(config: TrainConfig, history: History) -> bool:
    """At the epoch limit, or `patience` epochs after the best with perplexity no longer falling."""
    if len(history) >= config.max_epochs:
        return True
    if not history or len(history) - best_epoch(history)["epoch"] < config.patience:
        return False
    return not improves("perplexity", history[-1], history[:-1])
