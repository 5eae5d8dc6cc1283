"""The systems that a report compares: single runs, or a study's runs by seed."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mmcap.base.errors import MmcapError, unknown
from mmcap.base.files import listing, read_lines
from mmcap.runs.names import is_run
from mmcap.runs.run import Run, open_run

Systems = dict[str, list[Run]]  # by name, in order of seed


def _of_study(folder: Path) -> Systems:
    """In the order of the study's table, with its first baseline before the rest."""
    found: Systems = {}
    for path in listing(folder / "runs") if (folder / "runs").is_dir() else ():
        if (name := re.fullmatch(r"(.*)-seed\d+", path.name)) and (run := Run(path)).history():
            found.setdefault(name[1], []).append(run)
    if not found:
        raise MmcapError(f"{folder} has only scores. A report needs the study's runs/ folder too.")
    table = folder / "results.csv"
    rows = list(csv.DictReader(read_lines(table))) if table.is_file() else []
    baseline = next((key[2:] for row in rows[:1] for key in row if key.startswith("p_")), None)
    rows.sort(key=lambda row: row["system"] != baseline)
    order = dict.fromkeys([*(f"{row['group']}-{row['system']}" for row in rows), *found])
    return {
        name.removeprefix("all-"): sorted(found[name], key=lambda run: run.config.seed)
        for name in order
        if name in found
    }


def find_systems(paths: Sequence[Path], baseline: str | None) -> Systems:
    """The baseline comes first. Runs go by their folder's name, unless several share it."""
    systems: Systems = {}
    names = Counter(path.resolve().name for path in paths)
    for path in paths:
        if not is_run(path) and any((path / part).is_dir() for part in ("runs", "scores")):
            prefix = f"{path}/" if len(paths) > 1 else ""
            systems |= {prefix + name: runs for name, runs in _of_study(path).items()}
        else:
            name = path.resolve().name
            systems[name if names[name] == 1 else str(path)] = [open_run(path)]
    if not systems:
        raise MmcapError("name at least one run or study.")
    if baseline is not None and baseline not in systems:
        raise unknown("--baseline", baseline, systems)
    return dict(sorted(systems.items(), key=lambda pair: pair[0] != baseline))
