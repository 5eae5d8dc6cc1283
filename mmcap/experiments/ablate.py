"""Running a study: train and score what is missing from its grid, then write its tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmcap.base import devices, hosts
from mmcap.base.arguments import checked, takes_urls
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.base.process import configure
from mmcap.base.writing import is_vacant
from mmcap.config.loading import Overrides, locate, parse_overrides
from mmcap.data.store import Store
from mmcap.experiments.outputs import OutputFolder
from mmcap.experiments.runner import Runner
from mmcap.experiments.study import Cell, Study, describe, grid, load_study
from mmcap.experiments.summary import Result, Row, summarise
from mmcap.experiments.sweep import Selection
from mmcap.experiments.tables import Table, score_tables, write_tables


def _run(
    study: Study, cells: Sequence[Cell], data: Store, out: Path, together: bool | None
) -> list[Row]:
    folder, runner = OutputFolder(out), Runner(study, cells, data, out)
    selection = Selection(study, cells, runner)
    configure()
    together = not devices.on_cpu() if together is None else together
    chosen = selection.choose(together)
    results: dict[tuple[str, str], list[Result]] = {}
    for batch in runner.batches(chosen, together):
        seeds = results.setdefault((batch[0].group, batch[0].system), [])
        seeds += [outcome.result for outcome in runner.outcomes(batch, runner.final)]
    rows = summarise(study, runner.final.scoring.metrics, results)
    if selection.rows:
        cell_of = {(cell.group, cell.system): cell for cell in chosen}
        for row in rows:
            cell = cell_of[row["group"], row["system"]]
            row |= {
                "settings": describe(cell.settings),
                "candidate": cell.candidate,
                "runs": cell.runs,
            }
        hosts.on_lead(folder.write_csv, "sweep.csv", selection.rows)
    seed_count = f"mean ± s.d. of {len(study.seeds)} seeds" if study.seeds[1:] else "one seed"
    tables: list[Table] = []
    for group in dict.fromkeys(row["group"] for row in rows):
        own = [row for row in rows if row["group"] == group]
        tables += score_tables(
            own, study.baselines, f"{study.split} split, {seed_count}", group
        ).values()
        tables += selection.tables(group)
    hosts.on_lead(write_tables, folder, tables, rows, results)
    return rows


@checked
@takes_urls(out="update")
def ablate(
    study: PathLike,
    data: PathLike,
    out: PathLike,
    overrides: Overrides = (),
    *,
    seeds: Sequence[int] | None = None,
    together: bool | None = None,
) -> list[dict[str, Any]]:
    """Train and score every system of a study with every seed. This calls `mmcap.configure`.

    If the study has a sweep, every candidate is scored on the validation split, and only each
    system's best is then scored on the study's split.

    Args:
        study: A YAML file or a shipped name, such as "studies/elliott".
        data: The data set.
        out: The study's folder or URL, which gets the runs and the tables. Runs that are already
            scored are skipped, and unfinished ones are resumed.
        overrides: Config keys for every run, as a dict or as "KEY=VALUE" strings.
        seeds: Seeds to use in place of the study's.
        together: Whether to train a system's seeds in one program. The default is to do so on a
            GPU or TPU.

    Returns:
        The rows of `results.csv`.

    >>> from pathlib import Path
    >>> _ = Path("study.yaml").write_text("{systems: {mlm: elliott/mlm}, metrics: [cider]}")
    >>> small = {"model.hidden": 8, "train.max_epochs": 1}
    >>> [row["system"] for row in ablate("study.yaml", "data", "study", small, seeds=[0])]
    ['mlm']
    """
    path, dataset, out = locate(study), Store(data), Path(out)
    dataset.verify()
    loaded = load_study(path, {} if seeds is None else {"seeds": list(seeds)})
    cells = grid(loaded, path.parent, parse_overrides(overrides), dataset)
    if not (is_vacant(out) or (out / "runs").is_dir() or (out / "scores").is_dir()):
        raise MmcapError(f"{out} exists and holds no study. Choose another --out.")
    return _run(loaded, cells, dataset, out, together)
