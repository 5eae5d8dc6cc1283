"""How far a run has come: its finished epochs, the best of them, and any unfinished one."""

from dataclasses import dataclass, field
from typing import Any

from mmcap.base.errors import MmcapError
from mmcap.base.schema import validate

History = list[dict[str, Any]]  # a line of metrics for each epoch


@dataclass(frozen=True)
class PartEpoch:
    """How far an epoch had come when it was interrupted."""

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


def best_epoch(history: History) -> dict[str, Any]:
    """The line of the last epoch that improved on all before it."""
    return next(line for line in reversed(history) if line["best"])


def check_history(history: Any, origin: object) -> History:
    lines = validate(list[_Line], history, origin)
    if lines and not lines[0].best:
        raise MmcapError(f"{origin} has changed: its first epoch is not marked best.")
    return history
