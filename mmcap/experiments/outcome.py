"""A finished run's scores on disk. They are all that a study's tables need, and they are small."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base.errors import MmcapError
from mmcap.base.stored import read_versioned, write_versioned
from mmcap.base.writing import staged
from mmcap.config.effects import flatten
from mmcap.config.keys import Config
from mmcap.config.loading import from_keys
from mmcap.experiments.summary import Result

VERSION = 1
_KIND = "study result"
_PLAIN = ("fingerprint", "split", "training", "scores", "controls")
VOCABULARY_KEYS = (
    "data.tokenizer",
    "data.subwords",
    "data.lowercase",
    "data.min_count",
    "data.rare_words",
    "data.more_targets",
)


@dataclass(frozen=True)
class Outcome:
    path: Path
    config: Config
    fingerprint: str
    split: str
    training: dict[str, Any]  # epochs, best_epoch, seconds
    scores: dict[str, Any]
    controls: dict[str, dict[str, Any] | None]  # None for an input that the model does not read
    statistics: dict[str, np.ndarray]  # per image, for each text metric that succeeded

    @property
    def tokenizer(self) -> str:
        """The name of the tokeniser that it was scored with, as its signature gives it."""
        parts = dict(part.partition(":")[::2] for part in self.scores["signature"].split("|"))
        return parts.get("tok", "ptb")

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
        plain = {key: getattr(self, key) for key in _PLAIN}
        write_versioned(self.path, _KIND, VERSION, {"config": flatten(self.config), **plain})

    @classmethod
    def load(cls, path: Path) -> "Outcome":
        content = read_versioned(path, _KIND, VERSION)
        try:
            with np.load(path.with_suffix(".npz")) as archive:
                statistics = dict(archive)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise MmcapError(
                f"cannot read the statistics of {path}: {error}. Delete it to score again."
            ) from error
        plain = {key: content[key] for key in _PLAIN}
        return cls(path, from_keys(content["config"], path), statistics=statistics, **plain)
