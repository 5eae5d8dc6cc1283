"""Training a config on data sets, from the start or from where it stopped."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmcap.config.keys import Config
from mmcap.config.loading import Overrides, load_config, parse_overrides
from mmcap.data.store import Store
from mmcap.distributed import hosts
from mmcap.distributed.process import configure
from mmcap.inference.model import Model, load
from mmcap.io import urls
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike, as_paths
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import is_vacant, locked
from mmcap.runs.metadata import best_epoch
from mmcap.runs.run import Checkpoint, Run, open_run, write_settings
from mmcap.training.callbacks import Callback
from mmcap.training.interrupts import unwinding_on_sigterm
from mmcap.training.keeping import kept_keys
from mmcap.training.loop import fit
from mmcap.training.resuming import (
    check_data,
    check_not_past_end,
    check_same,
    clear_failed_start,
    is_uncentred,
    starting_config,
    warn_of_ignored_init,
    with_stored_limit,
)
from mmcap.training.schedule import is_finished
from mmcap.training.setup import centre_source_vectors, create
from mmcap.training.task_data import resolve, source_config, with_target


def _update(run: Run, config: Config, sets: Sequence[Store]) -> None:
    """Record the settings and the data sets' paths that changed on resuming."""
    pairs = zip(run.metadata.sets, sets, strict=True)
    metadata = run.metadata.with_sets(replace(x, path=urls.named(data.path)) for x, data in pairs)
    config = with_stored_limit(config, run.config)
    if (config, metadata) != (run.config, run.metadata):
        hosts.on_lead(write_settings, run.path, config, metadata)
        run.config, run.metadata = config, metadata
        run.checkpoints.keep_epochs = config.train.keep_epochs


def _finish_source(inside: Run, asked: Config | Model | None, sets: Sequence[Store]) -> None:
    """Train the source model inside a run. Once it is finished, no setting reaches it."""
    if isinstance(asked, Model):
        check_same(inside, asked.config, asked.metadata.data.fingerprint)
    if inside.packed:
        return
    if isinstance(asked, Config) and not is_finished(inside.config.train, inside.history()):
        check_same(inside, asked, sets[0].fingerprint)
        check_not_past_end(inside, asked)
        _update(inside, asked, sets)
    fit([inside], sets)


def _source_model(given: PathLike | Model) -> Model:
    if isinstance(given, Model):
        return given
    run = open_run(given)
    if not run.packed and not is_finished(run.config.train, run.history()):
        raise MmcapError(f"{run.path} is not finished. Train it to the end first.")
    return Model.of_run(run)


class Job(NamedTuple):
    config: Config  # resolved
    out: Path
    source: Config | Model | None  # a source model that is only a config is trained first
    parent: Model | None = None  # whose weights a new run starts from


def _create_unless_resumed(job: Job, sets: Sequence[Store]) -> None:
    clear_failed_start(job.out, job.config, sets, None)
    if is_vacant(job.out):
        create(job.out, job.config, sets, job.source, job.parent)


def _open(job: Job, sets: Sequence[Store]) -> Run:
    hosts.on_lead(_create_unless_resumed, job, sets)
    run = Run(job.out)
    if run.packed:
        raise MmcapError(f"{run.path} is packed, and cannot train on. Start from it with --init.")
    check_data(run, sets)
    check_same(run, job.config, sets[0].fingerprint)
    check_not_past_end(run, job.config)
    return run


def train_runs(
    jobs: Sequence[Job], sets: Sequence[Store], callbacks: Sequence[Callback] = ()
) -> list[Run]:
    """Train or resume one run, or several seeds of one config together."""
    runs = [_open(job, sets) for job in jobs]
    with unwinding_on_sigterm(), ExitStack() as locks:
        for run, job in zip(runs, jobs, strict=True):
            lock = locked(run.path, f"another process is training {run.path}. Wait for it.")
            hosts.on_lead(locks.enter_context, lock)
            if run.source is not None:
                _finish_source(run.source, job.source, sets)
                centre_source_vectors(run, sets)
            _update(run, job.config, sets)
        fit(runs, sets, callbacks)
    return runs


def _open_sets(data: PathLike | Sequence[PathLike]) -> list[Store]:
    sets = [Store(path) for path in as_paths(data)]
    if not sets or len({one.fingerprint for one in sets}) < len(sets):
        raise MmcapError("name each data set once with --data.")
    for one in sets:
        one.verify()
    return sets


@checked
@takes_urls(out="update")
def train(
    config: PathLike,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    overrides: Overrides = (),
    *,
    source_run: PathLike | Model | None = None,
    init: PathLike | Model | None = None,
    checkpoint: Checkpoint = "best",
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Train a model, or resume its run. This calls `mmcap.configure`.

    Args:
        config: A YAML file or a shipped name, such as "elliott/mlm".
        data: A data set, or a list of them.
        out: The run's folder or URL. An existing run is resumed.
        overrides: Config keys, as a dict or as "KEY=VALUE" strings.
        source_run: For a transfer config, a finished run to use as the source model. Otherwise the
            source model of `init` is used, or one is trained first with the same overrides.
        init: A run or a `Model` whose weights the new run starts from.
        checkpoint: Which weights of `init`: "best", "last" or an epoch.
        callbacks: Instances of `mmcap.Callback`. They do not see a source model's training.

    Returns:
        The best epoch's line of `metrics.jsonl`. It is epoch 0 if none beat the weights of `init`.

    >>> best = train("elliott/mlm", "data", "new-run", {"model.hidden": 8, "train.max_epochs": 1})
    >>> best["epoch"]
    1
    """
    configure()
    hosts.connect()
    keys, sets = parse_overrides(overrides), _open_sets(data)
    if load_config(config, keys).data.normalize is True and is_uncentred(Path(out)):
        keys["data.normalize"] = "rms"
    resolved = load_config(config, keys)
    if (earlier := starting_config(Path(out), init)) is None:
        resolved = resolve(resolved, sets)
    else:
        kept = kept_keys(with_target(resolved, sets), earlier)
        resolved = resolve(load_config(config, keys, kept), sets, earlier.targets)
    if init is None and checkpoint != "best":
        raise MmcapError("--checkpoint chooses among the weights of --init. Pass both.")
    hosts.on_lead(clear_failed_start, Path(out), resolved, sets, init)
    parent = None
    if init is not None and is_vacant(Path(out)):
        parent = load(init, checkpoint=checkpoint)
    elif init is not None:
        warn_of_ignored_init(Run(out), init)
    source: Config | Model | None = None
    if source_run is not None and not resolved.source_model:
        raise MmcapError(f"{config} has no source model. Leave out --source-run.")
    if resolved.source_model:
        source = _source_model(source_run) if source_run else parent and parent.source
        source = source or source_config(resolved, keys, sets)
    (run,) = train_runs([Job(resolved, Path(out), source, parent)], sets, callbacks)
    return best_epoch(run.history())
