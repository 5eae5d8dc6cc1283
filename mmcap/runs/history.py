"""How far a run has come: its finished epochs, the best of them, and any unfinished one."""

from dataclasses import dataclass, field
from typing import Any

from mmcap.base.errors import MmcapError
from mmcap.base.schema import validate

History = list[dict[str, Any]]  # a line of metrics for each epoch


@dataclass(frozen=True)
class PartEpoch:
    """How far an epoch had come when it was saved."""

    batches: int = 0
    tokens: int = 0
    loss: float = 0.0  # summed over the tokens
    seconds: float = 0.0
    tallies: dict[str, float] = field(default_factory=dict)  # the sums of self-critical training


@dataclass(frozen=True)
class Progress:
    history: History
    part: PartEpoch | None = None
    checksums: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Line:
    epoch: int
    step: int
    best: bool


def with_start(history: History) -> History:
    """The lines, after that of epoch 0 if the run started from another's weights."""
    if history and "start" in history[0]:
        return [history[0]["start"], *history]
    return history


def best_epoch(history: History) -> dict[str, Any]:
    """The line of the last epoch that improved on all before it. That can be epoch 0."""
    return next(line for line in reversed(with_start(history)) if line["best"])


def check_history(history: Any, origin: object) -> History:
    validate(list[_Line], history, origin)
    lines = validate(list[_Line], with_start(history), origin)
    if lines and not lines[0].best:
        raise MmcapError(f"{origin} has changed: its first epoch is not marked best.")
    return history
