"""The run folder, which holds all that is needed to resume or use a model."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmcap import devices
from mmcap.config import Config
from mmcap.config_files import dotted, from_keys, read_yaml, to_yaml
from mmcap.data.store import Dataset
from mmcap.errors import MmcapError
from mmcap.files import PathLike, read_json, read_versioned, write_json, write_text, write_versioned
from mmcap.models import build_model
from mmcap.models.base import Captioner, Params
from mmcap.runs.checkpoints import Checkpoints, History, best_epoch
from mmcap.text.vocabulary import Vocabulary

VERSION = 1
SOURCE = "source"
_MARKER, _CONFIG, _VOCABULARY = "run.json", "config.yaml", "vocabulary.json"


def _write_settings(folder: Path, config: Config, inputs: dict[str, Any], data: Dataset) -> None:
    write_text(folder / _CONFIG, to_yaml(config))
    trained_on = {"path": str(data.path), "fingerprint": data.fingerprint}
    write_versioned(folder / _MARKER, "run", VERSION, {"data": trained_on, **inputs})


def create_run(
    folder: Path,
    config: Config,
    vocabulary: Vocabulary,
    widths: Mapping[str, int],
    scale: float,
    data: Dataset,
) -> "Run":
    write_json(folder / _VOCABULARY, {"words": vocabulary.words})
    _write_settings(folder, config, {"widths": dict(widths), "scale": scale}, data)
    return Run(folder)


class Run:
    def __init__(self, path: PathLike) -> None:
        devices.configure()
        self.path = Path(path)
        marker = read_versioned(self.path / _MARKER, "run", VERSION)
        self.fingerprint: str = marker["data"]["fingerprint"]
        self.widths: dict[str, int] = marker["widths"]
        self.scale: float = marker["scale"]
        self._data_path = Path(marker["data"]["path"])
        self.config = from_keys(dotted(read_yaml(self.path / _CONFIG)), self.path / _CONFIG)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.source = Run(self.path / SOURCE) if self.config.source_model else None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        words = read_json(self.path / _VOCABULARY)["words"]
        return Vocabulary(words, drop_unknown=self.config.data.rare_words == "drop")

    @cached_property
    def model(self) -> Captioner:
        return build_model(self.config, len(self.vocabulary), self.widths)

    def dataset(self, path: PathLike | None = None) -> Dataset:
        """The data set at `path`, or else the one that the run was trained on."""
        if path is not None:
            return Dataset(path)
        if (
            self._data_path.is_dir()
            and (data := Dataset(self._data_path)).fingerprint == self.fingerprint
        ):
            return data
        raise MmcapError(
            f"{self._data_path}, where {self.path} was trained, has moved or changed. Pass --data."
        )

    def update(self, config: Config, data: Dataset) -> None:
        """Record settings that changed on resuming."""
        if (config, data.path) != (self.config, self._data_path):
            _write_settings(self.path, config, {"widths": self.widths, "scale": self.scale}, data)
            self.config, self._data_path = config, data.path

    def best(self) -> "Trained":
        """The model at its best epoch so far."""
        if not (history := self.checkpoints.history()):
            raise MmcapError(f"{self.path} has no checkpoint yet. Train it for an epoch first.")
        return Trained(
            self, devices.replicate(self.checkpoints.params(best_epoch(history)["step"]))
        )

    def write_metrics(self, history: History) -> None:
        """Bring metrics.jsonl level with the history, whose true copy is in the checkpoint."""
        path, text = (
            self.path / "metrics.jsonl",
            "".join(json.dumps(line) + "\n" for line in history),
        )
        if not path.exists() or path.read_bytes() != text.encode():
            write_text(path, text)

    def copy_to(self, folder: Path) -> None:
        shutil.copytree(
            self.path, folder, ignore=shutil.ignore_patterns(".*", "cache", "tensorboard")
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. The system drops the lock if the process dies."""
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise MmcapError(f"another process is training {self.path}. Wait for it.") from error
        try:
            yield
        finally:
            lock.release()


@dataclass(frozen=True)
class Trained:
    """A run's model with one set of parameters."""

    run: Run
    params: Params
