"""The systems that a report compares: runs, a study's runs by seed, or files of captions."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from io import StringIO
from pathlib import Path

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some, unknown
from mmcap.base.files import listing, read_utf8
from mmcap.config.decoding import DecodeConfig
from mmcap.config.effects import flatten
from mmcap.experiments import naming
from mmcap.experiments.outcome import Outcome
from mmcap.ingest.results import Results, read_results
from mmcap.runs.names import is_run
from mmcap.runs.run import Run, open_run
from mmcap.training.schedule import is_finished


@dataclass(frozen=True)
class System:
    """It has either runs or files, one for each seed."""

    runs: Sequence[Run] = ()
    files: dict[Path, Results] = field(default_factory=dict)
    decode: DecodeConfig | None = None  # what a sweep chose, in place of the runs' own settings


Systems = dict[str, System]


def _is_study(path: Path) -> bool:
    return not is_run(path) and any((path / part).is_dir() for part in ("runs", "scores"))


def _study_runs(folder: Path) -> dict[str, list[Run]]:
    """By the start of their names, and in order of seed."""
    found: dict[str, list[Run]] = {}
    for path in listing(folder / "runs") if (folder / "runs").is_dir() else ():
        if name := re.fullmatch(r"(.*)-seed\d+", path.name):
            found.setdefault(name[1], []).append(Run(path))
    if not found:
        raise MmcapError(f"{folder} has only scores. A report needs the study's runs/ folder too.")
    return {name: sorted(runs, key=lambda run: run.config.seed) for name, runs in found.items()}


def _chosen_decoding(folder: Path, row: dict[str, str]) -> DecodeConfig | None:
    """If a sweep chose how to decode, the chosen candidate's scores hold those settings."""
    if row.get("candidate") == row.get("runs"):
        return None
    for path in listing(folder / "scores"):
        if re.fullmatch(rf"{re.escape(row['candidate'])}-seed\d+\.json", path.name):
            return Outcome.load(path).config.decode
    raise MmcapError(f"{folder} has no scores of {row['candidate']}. Run `mmcap ablate` again.")


def _of_study(folder: Path, remarks: list[str]) -> Systems:
    """In the order of the study's table, with its first baseline before the rest."""
    found, table = _study_runs(folder), folder / "results.csv"
    rows = list(csv.DictReader(StringIO(read_utf8(table)))) if table.is_file() else []
    baseline = next((key[2:] for row in rows[:1] for key in row if key.startswith("p_")), None)
    rows.sort(key=lambda row: row["system"] != baseline)
    systems: Systems = {}
    for name, row in {f"{row['group']}-{row['system']}": row for row in rows}.items():
        if runs := found.get(row.get("runs", name)):
            systems[name] = System(runs, decode=_chosen_decoding(folder, row))
    undecided = set()
    for candidate, runs in found.items():
        name, swept, _ = candidate.partition("@")
        if name not in systems and swept:
            undecided.add(name)
        elif name not in systems:
            systems[name] = System(runs)
    for name in sorted(undecided - systems.keys()):
        remarks.append(f"{name} is left out, because its sweep has not chosen a candidate yet.")
    return {name.removeprefix("all-"): system for name, system in systems.items()}


def _is_finished(run: Run) -> bool:
    return run.packed or is_finished(run.config.train, run.history())


def _finished_seeds(name: str, system: System, remarks: list[str]) -> System:
    """Leave out the runs that are still training, and point out seeds that are not alike."""
    runs = []
    for run in system.runs:
        if _is_finished(run):
            runs.append(run)
        else:
            remarks.append(f"{run.path.name} is left out, because it has not finished training.")
    settings = [flatten(run.config, "in_scores") for run in runs]
    differing = {key for own in settings for key in own if own[key] != settings[0].get(key)}
    if differing := differing - {"seed"}:
        remarks.append(f"The seeds of {name} differ in {some(sorted(differing))}.")
    return replace(system, runs=runs)


def _of_paths(name: str, paths: Sequence[Path], encoding: str | None, remarks: list[str]) -> System:
    """A run that is named on its own is reported even if it is unfinished."""
    # What is not there is taken for a file if it has a suffix, so that the error suits it.
    files = [path for path in paths if not path.is_dir() and (path.exists() or path.suffix)]
    if len(files) == len(paths):
        return System(files={path: read_results(path, encoding) for path in paths})
    if files:
        raise MmcapError(f"the seeds of {name} must all be runs, or all be files of captions.")
    system = System([open_run(path) for path in paths])
    if len(paths) > 1:
        return _finished_seeds(name, system, remarks)
    if not _is_finished(system.runs[0]):
        remarks.append(f"{name} has not finished training.")
    return system


def find_systems(
    given: naming.Systems, baseline: str | None, encoding: str | None
) -> tuple[Systems, list[str]]:
    """The systems with the baseline first, and what a reader must be told about them."""
    named, systems = naming.name_systems(given), {}
    remarks: list[str] = []
    for name, paths in named.items():
        if len(paths) == 1 and _is_study(paths[0]):
            prefix = f"{paths[0]}/" if len(named) > 1 else ""
            for own, system in _of_study(paths[0], remarks).items():
                systems[prefix + own] = _finished_seeds(prefix + own, system, remarks)
        else:
            systems[name] = _of_paths(name, paths, encoding, remarks)
    for remark in remarks:
        warn(remark)
    systems = {name: system for name, system in systems.items() if system.runs or system.files}
    if named and not systems:
        raise MmcapError("there is no finished run to report on. Finish training first.")
    if not systems:
        raise MmcapError("name at least one run, study or file of captions.")
    if baseline is not None and baseline not in systems:
        raise unknown("--baseline", baseline, systems)
    return dict(sorted(systems.items(), key=lambda pair: pair[0] != baseline)), remarks
