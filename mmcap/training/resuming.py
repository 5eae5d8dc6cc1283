"""What has to stay the same when a run is resumed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from mmcap.config.keys import Config, flatten
from mmcap.data.store import Store
from mmcap.inference.model import Model
from mmcap.io import storage
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import PathLike
from mmcap.io.writing import locked
from mmcap.runs.metadata import TrainedOn
from mmcap.runs.run import Run, is_run, locate_run, open_run
from mmcap.training.schedule import is_finished
from mmcap.training.setup import origin_of


class Stored(Protocol):
    """A run, or the scores of one."""

    @property
    def path(self) -> Path: ...
    @property
    def config(self) -> Config: ...
    @property
    def fingerprint(self) -> str: ...


def check_data(run: Run, sets: Sequence[Store]) -> None:
    """Refuse to go on with other data, naming the difference."""
    if len(sets) != len(known := run.metadata.sets):
        raise MmcapError(
            f"{run.path} began with {some(one.path for one in known)}. Pass the same with --data, "
            "or choose another --out."
        )
    for trained_on, data in zip(known, sets, strict=True):
        _check_set(run, trained_on, data)


def _check_set(run: Run, known: TrainedOn, data: Store) -> None:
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


def with_stored_limit(config: Config, stored: Config) -> Config:
    """A config that leaves the length limit open takes the one that its run was given."""
    if config.decode.max_length is not None:
        return config
    return replace(config, decode=replace(config.decode, max_length=stored.decode.max_length))


def is_uncentred(out: Path) -> bool:
    """Whether a run has trained with `data.normalize=rms`, which it keeps when it is resumed."""
    if not is_run(out) or (run := Run(out)).config.data.normalize != "rms":
        return False
    return any(any(one.checkpoints.steps()) for one in (run, run.source) if one and not one.packed)


def check_same(stored: Stored, config: Config, fingerprint: str) -> None:
    """Refuse to go on with another config or data fingerprint, naming the difference."""
    if stored.fingerprint != fingerprint:
        raise MmcapError(
            f"{stored.path} comes from another data set (fingerprint {stored.fingerprint}, not "
            f"{fingerprint}). Pass that one, or choose another --out."
        )
    old, new = flatten(stored.config), flatten(with_stored_limit(config, stored.config))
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


def check_not_past_end(run: Run, config: Config) -> None:
    """Refuse limits that the run has passed, since its best epoch may lie beyond them."""
    train, history = config.train, run.history()
    for epochs in range(1, len(history)):
        if is_finished(train, history[:epochs]):
            raise MmcapError(
                f"{run.path} has trained for {len(history)} epochs, but train.max_epochs="
                f"{train.max_epochs} and train.patience={train.patience} would have ended it after "
                f"{epochs}. Raise them, or choose another --out."
            )


def _name(init: PathLike | Model) -> str:
    return init.name if isinstance(init, Model) else str(init)


def _started_from(run: Run, init: PathLike | Model) -> bool:
    return run.metadata.init == origin_of(str(locate_run(_name(init))))


def warn_of_ignored_init(run: Run, init: PathLike | Model) -> None:
    if not _started_from(run, init):
        origin = f", which started from {run.metadata.init}" if run.metadata.init else ""
        warn(
            f"--init {_name(init)} is ignored, because this resumes {run.path}{origin}. To start "
            f"from {_name(init)}, choose another --out."
        )


def starting_config(out: Path, init: PathLike | Model | None) -> Config | None:
    """The config whose abilities the run keeps: that of `init`, or its own if it is resumed."""
    if is_run(out):
        run = Run(out)
        if init is None or any(run.checkpoints.steps()) or _started_from(run, init):
            return run.config if run.metadata.init else None
    if init is None:
        return None
    return init.config if isinstance(init, Model) else open_run(init).config


def clear_failed_start(
    out: Path, config: Config, sets: Sequence[Store], init: PathLike | Model | None
) -> None:
    """Make way for a corrected command, if the run in `out` has saved no training.

    The old folder is renamed and not deleted, since it may hold a source model or a user's files.
    """
    if not is_run(out) or (run := Run(out)).packed or any(run.checkpoints.steps()):
        return
    same_data = [one.fingerprint for one in run.metadata.sets] == [x.fingerprint for x in sets]
    config = with_stored_limit(config, run.config)
    same_config = flatten(run.config, "fixed_on_resume") == flatten(config, "fixed_on_resume")
    if same_data and same_config and (init is None or _started_from(run, init)):
        return
    if any((out / "checkpoints").glob("damaged-*")):  # it did train, and resuming will say more
        return
    with locked(out, f"another process is training {out}. Wait for it."):
        aside = storage.move_aside(out, "failed")
    note(f"{out} had saved no training, so it starts anew. Its old files are in {aside}.")
