"""Training a config on a data set, from the start or from where it stopped."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from mmcap import devices, hosts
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
    fit([inside], data)


class Job(NamedTuple):
    config: Config  # resolved
    out: Path
    source: Config | Run | None  # a source model that is only a config is trained first


def _open(job: Job, data: Dataset) -> Run:
    hosts.on_lead(
        lambda: is_vacant(job.out) and setup.create(job.out, job.config, data, job.source)
    )
    run = Run(job.out)
    setup.check_data(run, data)
    setup.check_same(run, job.config, data.fingerprint)
    return run


def train_runs(jobs: Sequence[Job], data: Dataset) -> list[Run]:
    """Train or resume one run, or several seeds of one config together."""
    devices.configure()
    runs = [_open(job, data) for job in jobs]
    with ExitStack() as locks:
        for run, job in zip(runs, jobs, strict=True):
            locks.enter_context(run.locked())
            if run.source is not None:
                _finish_source(run.source, job.source, data)
            run.update(job.config, data)
        fit(runs, data)
    return runs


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
    (run,) = train_runs([Job(resolved, Path(out), source)], dataset)
    return best_epoch(run.checkpoints.history())
