"""What a study stores: each run's scores, an index of its systems, and its tables."""

import csv
import hashlib
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.config.keys import Config, flatten
from mmcap.config.loading import from_keys
from mmcap.io import storage
from mmcap.io.console import note
from mmcap.io.errors import MmcapError
from mmcap.io.files import read_utf8, read_versioned
from mmcap.io.validation import validate
from mmcap.io.writing import is_vacant, staged, write_versioned
from mmcap.runs.migrations import upgraded_keys
from mmcap.runs.run import is_run
from mmcap.studies.outputs import OutputFolder
from mmcap.studies.study import VOCABULARY_KEYS
from mmcap.studies.summary import Result

_RESULT, _RESULT_VERSION = "study result", 2
_INDEX, _INDEX_VERSION = "study.json", 1
_PLAIN = ("fingerprint", "split", "tokenizer", "mask_source", "training", "scores", "controls")


def _changed_in_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has the tokeniser and the masked share only in its signatures."""
    scored = filter(None, [content["scores"], *content["controls"].values()])
    parts = dict(x.partition(":")[::2] for one in scored for x in one["signature"].split("|"))
    return {
        "tokenizer": parts.get("tok", "ptb"),
        "mask_source": float(parts.get("mask_source", 0)),
        "config": upgraded_keys(content["config"]),
    }


@dataclass(frozen=True)
class Outcome:
    """A finished run's scores on disk. They are small, and all that a study's tables need."""

    path: Path
    config: Config
    fingerprint: str
    split: str
    tokenizer: str  # that it was scored with
    mask_source: float  # the share of source words that its masked controls hid
    training: dict[str, Any]  # epochs, best_epoch, seconds
    scores: dict[str, Any]
    controls: dict[str, dict[str, Any] | None]  # None for an input that the model does not read
    statistics: dict[str, np.ndarray]  # per image, for each text metric that succeeded

    @property
    def result(self) -> Result:
        keys = flatten(self.config)
        vocabulary = (self.fingerprint, *(keys[key] for key in VOCABULARY_KEYS))
        return Result(self.config.language, self.scores, self.statistics, self.controls, vocabulary)

    def save(self) -> None:
        """The JSON file goes last, so where it exists the statistics do too."""
        self.path.unlink(missing_ok=True)
        with staged(self.path.with_suffix(".npz")) as new, new.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **self.statistics)
        config, plain = flatten(self.config), {key: getattr(self, key) for key in _PLAIN}
        write_versioned(self.path, _RESULT, _RESULT_VERSION, {"config": config, **plain})

    @classmethod
    def load(cls, path: Path) -> "Outcome":
        content = read_versioned(path, _RESULT, _RESULT_VERSION)
        if content["version"] == 1:
            content |= _changed_in_version_2(content)
        try:
            with np.load(path.with_suffix(".npz")) as archive:
                statistics = dict(archive)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise MmcapError(
                f"cannot read the statistics of {path}: {error}. Delete it to score again."
            ) from error
        plain = {key: content[key] for key in _PLAIN}
        return cls(path, from_keys(content["config"], path), statistics=statistics, **plain)


@dataclass(frozen=True)
class StudySystem:
    """A row of the study's tables."""

    name: str
    runs: list[str]  # its folders in runs/, by seed. There are none until its sweep has chosen.
    decode: dict[str, Any] = field(default_factory=dict)  # the options that its sweep chose


@dataclass(frozen=True)
class StudyIndex:
    systems: list[StudySystem]  # the first baseline comes first
    digests: list[str] = field(default_factory=list)  # of every table that mmcap has written here


def _index_from_names(folder: Path) -> StudyIndex:
    """mmcap 0.1 wrote no index, so its studies have only results.csv and the names of the runs."""
    runs: dict[str, list[str]] = {}
    for path in sorted(folder.glob("runs/*"), key=lambda path: (len(path.name), path.name)):
        if match := re.fullmatch(r"(.*)-seed\d+", path.name):
            runs.setdefault(match[1], []).append(path.name)
    table, systems = folder / "results.csv", {}
    rows = list(csv.DictReader(StringIO(read_utf8(table)))) if table.is_file() else []
    rows = [row for row in rows if {"group", "system"} <= row.keys()]
    baseline = next((key[2:] for row in rows[:1] for key in row if key.startswith("p_")), None)
    for row in sorted(rows, key=lambda row: row["system"] != baseline):
        name, decode = f"{row['group']}-{row['system']}", {}
        if own := runs.get(row.get("runs", name)):
            if row.get("candidate") != row.get("runs"):  # its scores hold the chosen decoding
                scores = own[0].replace(row["runs"], row["candidate"], 1)
                decode = asdict(Outcome.load(folder / f"scores/{scores}.json").config.decode)
            systems[name] = own, decode
    for candidate, own in runs.items():
        name, swept, _ = candidate.partition("@")
        systems.setdefault(name, ([] if swept else own, {}))
    return StudyIndex([StudySystem(name.removeprefix("all-"), *x) for name, x in systems.items()])


def read_index(folder: Path) -> StudyIndex:
    if not (path := folder / _INDEX).exists():
        return _index_from_names(folder)
    return validate(StudyIndex, read_versioned(path, "study", _INDEX_VERSION), path)


def is_study(path: Path) -> bool:
    return not is_run(path) and any((path / x).exists() for x in (_INDEX, "runs", "scores"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class StudyFolder(OutputFolder):
    """Replaces only the tables whose digests are in its index, unless told to overwrite."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__(path)
        self._overwrite = overwrite
        self._unproven: list[Path] = []

    def _digests(self) -> set[str]:
        return set(read_index(self.path).digests if (self.path / _INDEX).exists() else ())

    def _has_scores(self) -> bool:
        for path in [*self.path.glob("scores/*.json"), *self.path.glob("sweep/*.json")]:
            with suppress(MmcapError):
                return bool(read_versioned(path, _RESULT, _RESULT_VERSION))
        return False

    def begin(self, systems: list[StudySystem], runs: Sequence[str], tables: Sequence[str]) -> None:
        """Refuse a folder or a table that may be somebody else's, and mark a new study."""
        present = [self.path / name for name in tables if (self.path / name).is_file()]
        is_indexed, digests = (self.path / _INDEX).exists(), self._digests()
        if not self._overwrite:
            self._unproven = [x for x in present if _digest(x.read_bytes()) not in digests]
        if not is_indexed and self._has_scores():
            return  # mmcap 0.1 kept no digests, so `finish` sets its tables aside
        is_begun = is_indexed or any(is_run(self.path / "runs" / name) for name in runs)
        if not (is_begun or is_vacant(self.path) or self._overwrite):
            raise MmcapError(
                f"{self.path} exists and holds no study. Choose another --out, or pass --overwrite."
            )
        if self._unproven:
            raise MmcapError(
                f"{self._unproven[0]} is not as this study wrote it. Move it, or pass --overwrite."
            )
        if not digests:
            self._write_index(StudyIndex(systems))

    def _write_index(self, index: StudyIndex) -> None:
        write_versioned(self.path / _INDEX, "study", _INDEX_VERSION, asdict(index))

    def finish(self, systems: list[StudySystem], tables: Mapping[str, str]) -> None:
        """The index goes first, so that it knows every table even if this is interrupted."""
        for path in filter(Path.exists, self._unproven):
            if path.read_bytes() != tables[path.name].encode():
                note(f"the earlier {path.name} is kept as {storage.move_aside(path, 'old')}")
        digests = self._digests() | {_digest(text.encode()) for text in tables.values()}
        self._write_index(StudyIndex(systems, sorted(digests)))
        self.write(tables)
