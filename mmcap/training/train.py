"""Training a config on data sets, from the start or from where it stopped."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from mmcap.base import hosts
from mmcap.base.arguments import checked, takes_urls
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths
from mmcap.base.process import configure
from mmcap.base.writing import is_vacant
from mmcap.config.keys import Config
from mmcap.config.loading import Overrides, load_config, parse_overrides
from mmcap.data.store import Store
from mmcap.runs.history import best_epoch
from mmcap.runs.run import Checkpoint, Run, open_run
from mmcap.training.callbacks import Callback
from mmcap.training.interrupts import unwinding_on_sigterm
from mmcap.training.languages import resolve, source_config
from mmcap.training.loop import fit
from mmcap.training.resuming import check_data, check_same, clear_failed_start, warn_of_ignored_init
from mmcap.training.schedule import is_finished
from mmcap.training.setup import create


def _finish_source(inside: Run, asked: Config | Run | None, sets: Sequence[Store]) -> None:
    """Train the source model inside a run. Once it is finished, no setting reaches it."""
    finished = is_finished(inside.config.train, inside.history())
    if isinstance(asked, Run):
        check_same(inside, asked.config, asked.fingerprint)
    elif asked is not None and not finished:
        check_same(inside, asked, sets[0].fingerprint)
        inside.update(asked, sets)
    if not inside.packed:
        fit([inside], sets)


class Job(NamedTuple):
    config: Config  # resolved
    out: Path
    source: Config | Run | None  # a source model that is only a config is trained first
    parent: Run | None = None  # whose weights a new run starts from
    checkpoint: Checkpoint = "best"  # of the parent


def _create_unless_resumed(job: Job, sets: Sequence[Store]) -> None:
    clear_failed_start(job.out, job.config, sets, None)
    if is_vacant(job.out):
        create(job.out, job.config, sets, job.source, job.parent, job.checkpoint)


def _open(job: Job, sets: Sequence[Store]) -> Run:
    hosts.on_lead(_create_unless_resumed, job, sets)
    run = Run(job.out)
    if run.packed:
        raise MmcapError(f"{run.path} is packed, and cannot train on. Start from it with --init.")
    check_data(run, sets)
    check_same(run, job.config, sets[0].fingerprint)
    return run


def train_runs(
    jobs: Sequence[Job], sets: Sequence[Store], callbacks: Sequence[Callback] = ()
) -> list[Run]:
    """Train or resume one run, or several seeds of one config together."""
    runs = [_open(job, sets) for job in jobs]
    with unwinding_on_sigterm(), ExitStack() as locks:
        for run, job in zip(runs, jobs, strict=True):
            locks.enter_context(run.locked())
            if run.source is not None:
                _finish_source(run.source, job.source, sets)
            run.update(job.config, sets)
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
    source_run: PathLike | None = None,
    init: PathLike | None = None,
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
        init: A run whose weights the new run starts from.
        checkpoint: Which weights of `init`: "best", "last" or an epoch.
        callbacks: Instances of `mmcap.Callback`. They do not see a source model's training.

    Returns:
        The best epoch's line of `metrics.jsonl`. It is epoch 0 if none beat the weights of `init`.

    >>> best = train("elliott/mlm", "data", "new-run", {"model.hidden": 8, "train.max_epochs": 1})
    >>> best["epoch"]
    1
    """
    configure()
    keys, sets = parse_overrides(overrides), _open_sets(data)
    resolved = resolve(load_config(config, keys), sets)
    if init is None and checkpoint != "best":
        raise MmcapError("--checkpoint chooses among the weights of --init. Pass both.")
    hosts.on_lead(clear_failed_start, Path(out), resolved, sets, init)
    parent = None
    if init is not None and is_vacant(Path(out)):
        parent = open_run(init)
    elif init is not None:
        warn_of_ignored_init(Run(out), init)
    source: Config | Run | None = None
    if source_run is not None and not resolved.source_model:
        raise MmcapError(f"{config} has no source model. Leave out --source-run.")
    if resolved.source_model:
        source = open_run(source_run) if source_run else parent and parent.source
        source = source or source_config(resolved, keys, sets)
    (run,) = train_runs([Job(resolved, Path(out), source, parent, checkpoint)], sets, callbacks)
    return best_epoch(run.history())
