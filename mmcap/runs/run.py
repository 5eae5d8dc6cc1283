"""The run folder, which holds all that is needed to resume or use a model."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
from pydantic import Field, PositiveInt

from mmcap.base import devices, hosts
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import PathLike, locked, read_json, write_json, write_text
from mmcap.base.schema import Many, validate
from mmcap.base.stored import open_folder, write_versioned
from mmcap.base.yaml_files import read_yaml
from mmcap.config.keys import Config
from mmcap.config.loading import dotted, from_keys, to_yaml
from mmcap.data.profile import Profile
from mmcap.data.recipe import Recipe
from mmcap.data.store import Dataset
from mmcap.data.task import FEATURES, Task
from mmcap.models.base import Captioner, Params
from mmcap.models.registry import build_model, declared_inputs, initial_params
from mmcap.runs.checkpoints import Checkpoints
from mmcap.runs.history import History
from mmcap.runs.names import MARKER, locate_run, shipped_runs
from mmcap.runs.packed import METRICS_FILE, WEIGHTS, Packed, write_weights
from mmcap.text.subwords import Subwords
from mmcap.text.vocabulary import Vocabulary

VERSION = 2
SOURCE = "source"
_CONFIG, _VOCABULARY, SUBWORDS = "config.yaml", "vocabulary.json", "subwords.model"


@dataclass(frozen=True)
class TrainedOn:
    path: str
    fingerprint: str
    summary: dict[str, str] = field(default_factory=dict)
    extractor: str | None = None
    recipe: Recipe | None = None


@dataclass(frozen=True)
class RunMetadata:
    """What a run knows of its inputs."""

    data: TrainedOn
    widths: dict[str, PositiveInt]
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    profiles: dict[Literal["image", "objects"], Profile] = field(default_factory=dict)
    more_data: list[TrainedOn] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)  # what it was trained to write from what

    @property
    def sets(self) -> list[TrainedOn]:
        return [self.data, *self.more_data]


@dataclass(frozen=True)
class _Words:
    words: Many[str]


def _write_settings(folder: Path, config: Config, metadata: RunMetadata) -> None:
    write_text(folder / _CONFIG, to_yaml(config))
    write_versioned(folder / MARKER, "run", VERSION, asdict(metadata))


def create_run(
    folder: Path, config: Config, vocabulary: Vocabulary, metadata: RunMetadata
) -> "Run":
    write_json(folder / _VOCABULARY, {"words": vocabulary.words})
    if isinstance(vocabulary, Subwords):
        (folder / SUBWORDS).write_bytes(vocabulary.model)
    _write_settings(folder, config, metadata)
    return Run(folder)


@cache
def _shapes(model: Captioner, **widths: int) -> Any:
    return jax.eval_shape(lambda: initial_params(model, widths, jax.random.key(0)))


class Run:
    def __init__(self, path: PathLike) -> None:
        hosts.connect()
        self.path = Path(path)
        content = open_folder(self.path / MARKER, "run", VERSION)
        self.metadata = metadata = validate(RunMetadata, content, self.path / MARKER)
        self.fingerprint, self.widths = metadata.data.fingerprint, metadata.widths
        self.config = from_keys(dotted(read_yaml(self.path / _CONFIG)), self.path / _CONFIG)
        if self.config.data.target is None or declared_inputs(self.config) != self.widths.keys():
            raise self._inconsistent()
        named = next((one for one in metadata.sets if one.extractor), metadata.data)
        self.extractor, self.recipe = named.extractor, named.recipe or Recipe.named(named.extractor)
        self.packed = (self.path / WEIGHTS).exists()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._weights = Packed(self.path) if self.packed else self.checkpoints
        self.source = Run(self.path / SOURCE) if self.config.source_model else None

    def _inconsistent(self) -> MmcapError:
        return MmcapError(
            f"the files of {self.path} do not belong together. Put back the {_CONFIG}, "
            f"{_VOCABULARY} and {MARKER} that it was trained with."
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        path = self.path / _VOCABULARY
        words = validate(_Words, read_json(path), path).words
        if not self.config.data.subwords:
            return Vocabulary(words, drop_unknown=self.config.data.rare_words == "drop")
        try:
            pieces = Subwords((self.path / SUBWORDS).read_bytes(), self.config.data.lowercase)
        except (OSError, RuntimeError, ValueError) as error:
            raise MmcapError(
                f"cannot read {self.path / SUBWORDS}. Restore it from a copy."
            ) from error
        if list(pieces.words) != words:
            raise self._inconsistent()
        return pieces

    @cached_property
    def model(self) -> Captioner:
        return build_model(self.config, len(self.vocabulary))

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(_shapes(self.model, **self.widths)))

    def reads(self, task: Task, modality: str) -> bool:
        """Whether the "image" or the "source" reaches the model, if only through a source model."""
        if modality == "source":
            return task.source is not None
        if task.source and self.source and FEATURES & self.source.widths.keys():
            return True
        return task.sees

    def dataset(self, path: PathLike | None = None) -> Dataset:
        """The data set at `path`, or else the first that the run was trained on."""
        if path is not None:
            return Dataset(path)
        if not self.metadata.data.path:
            raise MmcapError(f"{self.path.name} comes without its data set. Pass --data.")
        own = Path(self.metadata.data.path)
        if own.is_dir() and (data := Dataset(own)).fingerprint == self.fingerprint:
            return data
        raise MmcapError(
            f"{own}, where {self.path} was trained, has moved or changed. Pass --data."
        )

    def _trained_on(self, paths: Sequence[str]) -> RunMetadata:
        first, *more = (replace(x, path=p) for x, p in zip(self.metadata.sets, paths, strict=True))
        return replace(self.metadata, data=first, more_data=more)

    def update(self, config: Config, sets: Sequence[Dataset]) -> None:
        """Record settings that changed on resuming."""
        metadata = self._trained_on([str(data.path) for data in sets])
        if (config, metadata) != (self.config, self.metadata):
            hosts.on_lead(_write_settings, self.path, config, metadata)
            self.config, self.metadata = config, metadata

    def check_params(self, params: Params) -> None:
        if jax.tree.map(np.shape, params) != jax.tree.map(
            np.shape, _shapes(self.model, **self.widths)
        ):
            raise self._inconsistent()

    def history(self) -> History:
        """A line of metrics for each finished epoch."""
        return self._weights.history()

    def best(self) -> "Trained":
        """The model at its best epoch so far."""
        if (params := self._weights.best_params()) is None:
            raise MmcapError(f"{self.path} has no checkpoint yet. Train it for an epoch first.")
        self.check_params(params)
        return Trained(self, devices.replicate(params))

    def write_metrics(self, history: History) -> None:
        """Bring metrics.jsonl level with the history, whose true copy is in the checkpoint."""
        path = self.path / METRICS_FILE
        text = "".join(json.dumps(line) + "\n" for line in history)
        if not path.exists() or path.read_bytes() != text.encode():
            write_text(path, text)

    def copy_to(self, folder: Path) -> None:
        shutil.copytree(
            self.path,
            folder,
            ignore=shutil.ignore_patterns(".*", "cache", "tensorboard", "damaged-*"),
        )

    def pack(self, folder: Path) -> None:
        """Write a small copy to share, which names no path and cannot be resumed."""
        if self.source is not None:
            self.source.pack(folder / SOURCE)
        metadata = self._trained_on([""] * len(self.metadata.sets))
        create_run(folder, self.config, self.vocabulary, metadata).write_metrics(self.history())
        write_weights(folder, jax.device_get(self.best().params))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out."""
        with ExitStack() as stack:
            lock = locked(self.path, f"another process is training {self.path}. Wait for it.")
            hosts.on_lead(stack.enter_context, lock)
            yield


def open_run(name: PathLike) -> Run:
    """The run in this folder, or the shipped one of this name."""
    if not (folder := locate_run(name)).exists():
        raise MmcapError(
            f"{name} is not an mmcap run: there is no such folder, and the shipped models are "
            f"{some(shipped_runs())}."
        )
    return Run(folder)


@dataclass(frozen=True)
class Trained:
    """A run's model with one set of parameters."""

    run: Run
    params: Params
