"""Training a config on a data set, from the start or from where it stopped."""

from pathlib import Path
from typing import Any

from mmcap.config import Config
from mmcap.config_files import Overrides, load_config, parse_overrides
from mmcap.data.store import Dataset
from mmcap.errors import MmcapError
from mmcap.files import PathLike, is_vacant
from mmcap.runs.checkpoints import best_epoch
from mmcap.runs.run import Run
from mmcap.training import setup
from mmcap.training.loop import fit
from mmcap.training.schedule import is_finished


def _finish_source(inside: Run, asked: Config | Run | None, data: Dataset) -> None:
    """Train the source model inside a run. Once it is finished, no setting reaches it."""
    if isinstance(asked, Run):
        setup.check_same(inside, asked.config, asked.fingerprint)
    elif asked is not None and not is_finished(inside.config.train, inside.checkpoints.history()):
        setup.check_same(inside, asked, data.fingerprint)
        inside.update(asked, data)
    fit(inside, data)


def train_run(config: Config, data: Dataset, out: Path, source: Config | Run | None) -> Run:
    """Train a resolved config. A source model that is only a config is trained first."""
    run = setup.create(out, config, data, source) if is_vacant(out) else Run(out)
    setup.check_data(run, data)
    setup.check_same(run, config, data.fingerprint)
    with run.locked():
        if run.source is not None:
            _finish_source(run.source, source, data)
        run.update(config, data)
        fit(run, data)
    return run


def train(
    config: PathLike,
    data: PathLike,
    out: PathLike,
    overrides: Overrides = (),
    *,
    source_run: PathLike | None = None,
) -> dict[str, Any]:
    """Train `config`, a YAML path or shipped name, into the folder `out`, or resume that run.

    `overrides` are "KEY=VALUE" strings or a mapping. A transfer config first trains its source
    model, with the same overrides, unless `source_run` names a finished one. Returns the metrics
    of the best epoch.
    """
    keys, dataset = parse_overrides(overrides), Dataset(data)
    resolved = setup.resolve(load_config(config, keys), dataset)
    source: Config | Run | None = None
    if source_run is not None and not resolved.source_model:
        raise MmcapError(f"{config} has no source model. Leave out --source-run.")
    if resolved.source_model:
        source = Run(source_run) if source_run else setup.source_config(resolved, keys, dataset)
    return best_epoch(train_run(resolved, dataset, Path(out), source).checkpoints.history())
