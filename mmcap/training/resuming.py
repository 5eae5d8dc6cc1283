"""What has to stay the same when a run is resumed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from mmcap.base.errors import MmcapError, some
from mmcap.config.effects import flatten
from mmcap.config.keys import Config
from mmcap.data.store import Dataset
from mmcap.runs.run import Run, TrainedOn


class Stored(Protocol):
    """A run, or the scores of one."""

    @property
    def path(self) -> Path: ...
    @property
    def config(self) -> Config: ...
    @property
    def fingerprint(self) -> str: ...


def check_data(run: Run, sets: Sequence[Dataset]) -> None:
    """Refuse to go on with other data, naming the difference."""
    if len(sets) != len(known := run.metadata.sets):
        raise MmcapError(
            f"{run.path} began with {some(one.path for one in known)}. Pass the same with --data, "
            "or choose another --out."
        )
    for trained_on, data in zip(known, sets, strict=True):
        _check_set(run, trained_on, data)


def _check_set(run: Run, known: TrainedOn, data: Dataset) -> None:
    old, new = known.summary, data.summary
    if known.fingerprint == data.fingerprint or not old:
        return
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    differences = (
        f"the {key}"
        if key.startswith("content")
        else f"{key} ({old.get(key, 'none')}, now {new.get(key, 'none')})"
        for key in changed
    )
    raise MmcapError(
        f"{run.path} comes from another data set, {known.path}. This one differs in "
        f"{some(differences)}. Pass the data that it began with, or choose another --out."
    )


def check_same(stored: Stored, config: Config, fingerprint: str) -> None:
    """Refuse to go on with another config or data fingerprint, naming the difference."""
    if stored.fingerprint != fingerprint:
        raise MmcapError(
            f"{stored.path} comes from another data set (fingerprint {stored.fingerprint}, not "
            f"{fingerprint}). Pass that one, or choose another --out."
        )
    old, new = flatten(stored.config), flatten(config)
    fixed = list(flatten(stored.config, "fixed_on_resume"))
    if config.train.decay in ("linear", "cosine"):  # the rate reaches zero at the last epoch
        fixed.append("train.max_epochs")
    changed = [key for key in fixed if old[key] != new.get(key)]
    if changed:
        differences = some(f"{key}={old[key]} (now {new.get(key)})" for key in changed)
        raise MmcapError(
            f"{stored.path} was started with {differences}. Resume it with the same settings, "
            "or choose another --out."
        )
